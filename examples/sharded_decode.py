"""One decode step over a request whose pages are dealt across ranks.

torchrun --nproc-per-node 2 examples/sharded_decode.py
"""

import os

import torch
import torch.distributed as dist

import keysieve as ks
from keysieve import distributed

if "RANK" not in os.environ:  # not under torchrun: a group of one
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
elif torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.set_default_device("cuda")
    dist.init_process_group("nccl")
else:
    dist.init_process_group("gloo")

# Each rank holds 64 pages of its own, and knows the request's whole length.
torch.manual_seed(dist.get_rank())
index, latents = ks.IndexCache.empty(64, 64), ks.LatentCache.empty(64, 64)
index.write(torch.arange(4096), torch.randn(4096, 128))
latents.write(torch.arange(4096), torch.randn(4096, 576))
batch = ks.Batch(torch.arange(64)[None], lengths=torch.tensor([4096 * dist.get_world_size()]))

torch.manual_seed(1000)  # the queries are the same everywhere
index_q, weights, q = torch.randn(1, 64, 128).bfloat16(), torch.randn(1, 64), torch.randn(1, 16, 576).bfloat16()
chosen = distributed.select_tokens(index_q, weights, index, batch, k=2048)
out, lse = distributed.sparse_attention(q, latents, chosen.slots, scale=192**-0.5)

print(f"rank {dist.get_rank()} holds {int((chosen.slots >= 0).sum())} of the 2,048 winners; lse {lse[0, 0]:.4f}")
dist.destroy_process_group()
