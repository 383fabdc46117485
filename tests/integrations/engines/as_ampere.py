"""Tells vLLM that an H100 is an Ampere or an Ada, in every process with `write_site`'s folder on its path."""

import pytest

SHARED_BYTES = {80: 163 << 10, 89: 99 << 10}


def write_site(folder, sm, with_tilelang):
    (folder / "sitecustomize.py").write_text(f"import {__name__} as own\nown.pretend({sm}, {with_tilelang})\n")


def forbid_hoppers_libraries():
    from tests.integrations.engines.vllm.compiled import everywhere

    def absent(*_, **__):
        raise RuntimeError("a library that has no code for this GPU was called")

    for module, names in {
        "vllm.utils.deep_gemm": "fp8_fp4_mqa_logits fp8_fp4_paged_mqa_logits get_paged_mqa_logits_metadata fp8_einsum",
        "vllm.v1.attention.ops.flashmla": "flash_mla_sparse_fwd flash_mla_with_kvcache",
        "vllm.vllm_flash_attn": "flash_attn_varlen_func",
    }.items():
        for name in names.split():
            everywhere(pytest.MonkeyPatch(), module, name, absent)


def compile_triton_for(sm):
    """Each kernel is built for that GPU to the end, and its PTX is then assembled again for the one that is here."""
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.backends.nvidia.driver import CudaDriver
    from triton.compiler import compiler

    assemble = CUDABackend.make_cubin

    def for_both(self, ptx, metadata, options, capability):
        assert capability == sm
        assemble(self, ptx, metadata, options, sm)
        return assemble(self, ptx, metadata, options, 90)

    CudaDriver.get_current_target = lambda _: GPUTarget("cuda", sm, 32)
    CUDABackend.make_cubin = for_both
    compiler.max_shared_mem = lambda _: SHARED_BYTES[sm]


def compile_tilelang_for(sm):
    from tilelang.contrib import nvcc

    build = nvcc.compile_cuda

    def through_ptx(code, form, arch, **options):
        assert arch == [f"-arch=sm_{sm}"]
        return build(code, form, ["-gencode", f"arch=compute_{sm},code=sm_90"], **options)

    nvcc.compile_cuda = through_ptx


def pretend(sm, with_tilelang):
    """Triton and TileLang need cache folders of their own."""
    import torch

    torch.cuda.get_device_capability = lambda *_, **__: divmod(sm, 10)
    compile_triton_for(sm)
    from vllm.third_party import pynvml

    pynvml.nvmlDeviceGetCudaComputeCapability = lambda _: divmod(sm, 10)
    forbid_hoppers_libraries()
    if with_tilelang:
        compile_tilelang_for(sm)
