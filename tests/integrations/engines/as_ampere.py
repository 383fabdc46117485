"""Tells vLLM that an H100 has capability 8.0, in every process that has the folder from `write_site` on its path."""

import pytest


def write_site(folder, with_tilelang):
    (folder / "sitecustomize.py").write_text(f"import {__name__} as own\nown.pretend({with_tilelang})\n")


def forbid_hoppers_libraries():
    from tests.integrations.engines.vllm.compiled import everywhere

    def absent(*_, **__):
        raise RuntimeError("a library that has no code for sm_80 was called")

    for module, names in {
        "vllm.utils.deep_gemm": "fp8_fp4_mqa_logits fp8_fp4_paged_mqa_logits get_paged_mqa_logits_metadata fp8_einsum",
        "vllm.v1.attention.ops.flashmla": "flash_mla_sparse_fwd flash_mla_with_kvcache",
        "vllm.vllm_flash_attn": "flash_attn_varlen_func",
    }.items():
        for name in names.split():
            everywhere(pytest.MonkeyPatch(), module, name, absent)


def compile_triton_for_sm_80():
    """Each kernel is built for sm_80 to the end, and its PTX is then assembled again for the GPU that is here."""
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.backends.nvidia.driver import CudaDriver

    assemble = CUDABackend.make_cubin

    def for_both(self, ptx, metadata, options, capability):
        assert capability == 80
        assemble(self, ptx, metadata, options, 80)
        return assemble(self, ptx, metadata, options, 90)

    CudaDriver.get_current_target = lambda _: GPUTarget("cuda", 80, 32)
    CUDABackend.make_cubin = for_both


def compile_tilelang_for_sm_80():
    from tilelang.contrib import nvcc

    build = nvcc.compile_cuda

    def through_ptx(code, form, arch, **options):
        assert arch == ["-arch=sm_80"]
        return build(code, form, ["-gencode", "arch=compute_80,code=sm_90"], **options)

    nvcc.compile_cuda = through_ptx


def pretend(with_tilelang):
    """Triton and TileLang need cache folders of their own."""
    import torch

    torch.cuda.get_device_capability = lambda *_, **__: (8, 0)
    compile_triton_for_sm_80()
    from vllm.third_party import pynvml

    pynvml.nvmlDeviceGetCudaComputeCapability = lambda _: (8, 0)
    forbid_hoppers_libraries()
    if with_tilelang:
        compile_tilelang_for_sm_80()
