"""The conversions that the plugin gives Triton on Ampere. Each test has a process of its own, as they stay."""

import pytest
import torch
import triton
import triton.language as tl

from keysieve.integrations.engines import software_fp8
from tests.processes import forked, output_of, python


def convert(source, target, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at))


def square(source, target, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    tile = tl.load(source + at, at < 99, 0.0)
    tl.store(target + at, tl.dot(tile, tile))


def conversions_in(capability, installed):
    """Whether each kernel's PTX has e4m3 instructions."""
    if installed:
        software_fp8.install()
    found = []
    for function, source, target in (
        (convert, "bf16", "fp8e4nv"),
        (convert, "fp8e4nv", "fp16"),
        (square, "fp8e4nv", "fp32"),
    ):
        signature = {"source": f"*{source}", "target": f"*{target}", "BLOCK": "constexpr"}
        program = triton.compiler.ASTSource(triton.jit(function), signature, {"BLOCK": 32})
        try:
            found.append(
                ".e4m3"
                in triton.compile(program, triton.backends.compiler.GPUTarget("cuda", capability, 32)).asm["ptx"]
            )
        except triton.CompilationError:
            found.append(None)
    return found


@pytest.mark.parametrize(
    ("capability", "installed", "expected"), [(80, False, None), (80, True, False), (89, True, True)]
)
def test_ampere_gets_them_and_ada_keeps_its_own(capability, installed, expected):
    assert forked(conversions_in, capability, installed).result() == [expected] * 3


def compare_with_the_hardware():
    """Every value of 16 bits, with its neighbours in fp32; and every code."""
    from tests.integrations.engines.as_ampere import compile_triton_for

    upper = torch.arange(1 << 16, dtype=torch.int32, device="cuda") << 16
    values = torch.cat([upper + low for low in (0, 1, 0x8000, 0xFFFF)]).view(torch.float32)
    codes = torch.arange(256, device="cuda").to(torch.uint8).view(torch.float8_e4m3fn)

    def both_ways():
        kernel, encoded, decoded = triton.jit(convert), codes.new_empty(len(values)), values.new_empty(256)
        ptx = kernel[(len(values) // 256,)](values, encoded, 256).asm["ptx"]
        kernel[(1,)](codes, decoded, 256)
        return ".e4m3" in ptx, encoded.view(torch.uint8), decoded.nan_to_num(999).view(torch.int32)

    native = both_ways()
    software_fp8.install()
    compile_triton_for(80)
    ours = both_ways()
    print(native[0], ours[0], torch.equal(native[1], ours[1]), torch.equal(native[2], ours[2]))


def test_they_give_the_hardwares_bits(hopper, tmp_path):
    script = f"import {__name__} as own; own.compare_with_the_hardware()"
    assert output_of(python("-c", script, TRITON_CACHE_DIR=str(tmp_path))) == "True False True True\n"
