"""The portable path's CUDA kernels spill on no card, and on an H100 they hold nothing that an A100 lacks."""

import functools
import re

import pytest
import torch

import keysieve as ks
from keysieve.compat import deep_gemm
from keysieve.runtime import compiler
from keysieve.runtime.device import standing_in
from keysieve.runtime.gpu import Gpu, pretending
from tests.cards import CARDS
from tests.helpers import kernels_of
from tests.runtime.sass import AFTER_AMPERE, sass_of
from tests.sampling import EVERYTHING, sample

FORCED = Gpu((9, 0), 132, portable=True)
ints = functools.partial(torch.zeros, dtype=torch.int32)


def scores(heads, format, dim=128, page_size=64):
    cache = ks.IndexCache.empty(4, page_size, dim, format=format)
    q = torch.zeros(1, heads, dim).to(torch.bfloat16 if format == "bf16" else torch.float8_e4m3fn)
    ks.index_scores(q, torch.zeros(1, heads), cache, ks.Batch(ints(1, 4), ints(1), ints(2)))


def spans():
    q = torch.zeros(1, 64, 128).to(torch.float8_e4m3fn)
    deep_gemm.fp8_mqa_logits(q, (q[0], torch.zeros(64)), torch.zeros(1, 64), ints(1), ints(1))


def attention(format, width=None, reach="slots"):
    cache = ks.LatentCache.empty(4, 64, width, format=format)
    q, batch = torch.zeros(1, 64, cache.dim).bfloat16(), ks.Batch(ints(1, 4), ints(1))
    if reach == "slots":
        ks.sparse_attention(
            q, cache, ints(1, 512), scale=1, extra=(cache, ints(1, 128)) if format == "fp8_v4" else None
        )
    elif reach == "blocks":
        ks.block_attention(q, cache, batch, ints(1, 1, 512), scale=1, block_size=4, tail="own")
    else:
        ks.paged_attention(q, cache, batch, scale=1)


def topk():
    ks.topk(torch.zeros(1, 64), 2048, lengths=ints(1), page_table=ints(1, 1), page_size=64)


CALLS = [
    *((scores, heads, "fp8_index") for heads in (64, 32, 16)),
    *((scores, 32, format) for format in ("mxfp4_index", "e4m3")),
    *((scores, heads, "bf16") for heads in (64, 4)),
    (scores, 100, "bf16", 256),
    (scores, 64, "fp8_index", 128, 1),
    (spans,),
    *((attention, format) for format in ("fp8_v32", "fp8_v4", "fp8_nope")),
    *((attention, format, width) for format in ("bf16", "e4m3") for width in (576, 512)),
    (attention, "fp8_nope", None, "blocks"),
    (attention, "bf16", 576, "window"),
    (topk,),
]


def programs_of(gpu, call, *options):
    with pretending(gpu):
        kernels = kernels_of(lambda: call(*options), at_any_size=True)
    programs = sorted((one.program for one in kernels if one.language == "CUDA"), key=repr)
    assert programs
    return programs if EVERYTHING else sample(programs, 99)


@pytest.mark.parametrize("call", CALLS, ids=lambda call: "-".join(map(str, (call[0].__name__, *call[1:]))))
@pytest.mark.parametrize("card", ["A100", *["RTX 3090", "L40S", "RTX 5090"] * EVERYTHING])
@pytest.mark.slow
def test_no_plan_spills(card, call):
    for program in programs_of(CARDS[card], *call):
        log = compiler.build(program, CARDS[card].target)[1]
        assert "warning" not in log
        assert " 0 bytes spill stores" in log, re.findall(r"KS_(?!\w*FIELDS)\w+ .{1,12}\n", program.text)


@pytest.mark.parametrize("call", [CALLS[0], CALLS[3], CALLS[10], CALLS[-1]], ids=lambda call: call[0].__name__)
@pytest.mark.slow
def test_the_forced_path_has_only_amperes_instructions(call):
    for program in programs_of(FORCED, *call):
        sass = sass_of(compiler.build(program, FORCED.target)[0])
        assert "code for sm_90" in sass
        assert not re.findall(AFTER_AMPERE, sass)


def test_ada_multiplies_in_fp8_and_its_code_does_not_pass_for_amperes():
    ada = standing_in("sm_89", (9, 0))
    program = programs_of(ada, *CALLS[0])[0]
    assert "QMMA.16832.F32.E4M3.E4M3" in sass_of(compiler.build(program, "sm_89")[0])
    assert re.findall(AFTER_AMPERE, sass_of(compiler.build(program, ada.target)[0]))


def test_a_gpu_stands_in_only_for_older_ones():
    assert [standing_in(name, (8, 6)).target for name in ("sm_80", "sm_86")] == ["sm_80:sm_86", "sm_86"]
    with pytest.raises(ks.Unsupported, match="KEYSIEVE_PORTABLE is 'sm_89'; on this GPU it takes 0, 1, sm_80, sm_86"):
        standing_in("sm_89", (8, 6))
