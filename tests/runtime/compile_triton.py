"""Compiles the Triton kernels for a GPU that is not here, through the real launch code.

    python -m tests.runtime.compile_triton 90

It is a program of its own, since the other tests put Triton in interpreter mode. It prints a JSON line for each kernel.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

import keysieve as ks
from keysieve.runtime import device as devices
from keysieve.runtime import launcher


class AbsentDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def report(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    mma = bool(re.search(r"\bw?g?mma\.", kernel.asm["ptx"]))
    facts = {"name": kernel.name, "shared": kernel.metadata.shared, "registers": registers, "stack": stack, "mma": mma}
    print(json.dumps(facts), flush=True)


def compile_instead_of_launching(capability, report=report):
    triton.runtime.driver.set_active(AbsentDriver(capability))
    devices.gpu_of = lambda _: devices.Gpu(divmod(capability, 10), 132)
    launcher.launch, launcher.tensor_map = lambda *_: None, lambda *_: ()
    triton.JITFunction.__getitem__ = lambda kernel, grid: (
        lambda *arguments, **options: report(kernel.warmup(*arguments, grid=grid, **options))
    )


def launch_everything():
    table, lengths, slots = torch.zeros(1, 64, dtype=torch.int32), torch.ones(1, dtype=torch.int32), torch.arange(2)
    cache = ks.IndexCache.empty(4)
    cache.write(slots, torch.zeros(2, 128))
    ks.index_scores(torch.zeros(16, 64, 128).bfloat16(), torch.zeros(16, 64), cache, ks.Batch(table, lengths, slots))
    cache = ks.IndexCache.empty(4, 1, 256, dtype=torch.bfloat16)
    ks.index_scores(torch.zeros(1, 100, 256).bfloat16(), torch.zeros(1, 100), cache, ks.Batch(table, lengths))

    picks, sinks = torch.zeros(1, 2048, dtype=torch.int32), torch.zeros(16)
    for width in (656, 584, 576):
        cache = ks.LatentCache.empty(4, 64, width)
        cache.write(slots, torch.zeros(2, cache.dim))
        extra = (cache, picks) if width == 584 else None
        ks.sparse_attention(torch.zeros(1, 16, cache.dim).bfloat16(), cache, picks, scale=0.1, sinks=sinks, extra=extra)
    for dtype in (torch.float8_e4m3fn, torch.float16):
        cache = ks.KVCache.empty(4, 16, 2, 256, dtype=dtype)
        cache.write(slots, *torch.zeros(2, 2, 2, 256))
        ks.sparse_attention(torch.zeros(1, 16, 256).half(), cache, picks, scale=0.1, sinks=sinks, num_splits=1)
    ks.sparse_attention(torch.zeros(1, 128, 256).half(), cache, picks, scale=0.1)
    latents, extra = ks.LatentCache.empty(4, 64, 576), (ks.LatentCache.empty(4, 64, 656), picks)
    ks.sparse_attention(torch.zeros(1, 64, 576).bfloat16(), latents, picks, scale=0.1, extra=extra)

    ragged, decode, wide = ks.Batch(table, lengths, slots), ks.Batch(table, lengths), torch.zeros(80, 16, 256).half()
    q, blocks = torch.zeros(305, 1, 128).bfloat16(), torch.zeros(1, 2, 16, dtype=torch.int32)
    ks.select_blocks(q, ks.IndexCache.empty(4, 128, dtype=torch.bfloat16), ragged, 16)
    ks.block_scores(q[:1], ks.IndexCache.empty(4), decode, reduce="lse")
    ks.block_scores(wide, ks.IndexCache.empty(4, 1, 256, dtype=torch.float16), decode, block_size=100)
    ks.block_attention(wide[:1], cache, decode, blocks, scale=0.1, sinks=sinks, num_splits=1)
    ks.paged_attention(wide[..., :64], ks.KVCache.empty(4, 1, 2, 64, dtype=torch.float8_e4m3fn), ragged, scale=0.1)

    # Triton turns each integer argument that equals 1 into a constant, which is a program of its own.
    one, cache = torch.zeros(1, 1, 1).bfloat16(), ks.IndexCache.empty(1, 1, 1, dtype=torch.bfloat16)
    cache.write(lengths, one[0])
    ks.index_scores(one, one[0], cache, ks.Batch(table[:, :1], lengths, visible=lengths))
    ks.sparse_attention(one, ks.KVCache(one[None], one[None]), picks[:, :1], scale=1.0)
    ks.select_blocks(one, cache, ks.Batch(table[:, :1], lengths), 1, block_size=1)
    ks.block_attention(
        one, ks.KVCache(one[None], one[None]), ks.Batch(table[:, :1], lengths), blocks[:, :1, :1], scale=1
    )
    ks.merge_states(one[None], one.float())


if __name__ == "__main__":
    compile_instead_of_launching(int(sys.argv[1]))
    launch_everything()
