"""The 68-byte index keys."""

import math

import torch

import keysieve as ks
from keysieve.formats import mxfp4_index
from tests.caches.test_caches import page_bytes
from tests.helpers import ints, relative_error, write_anywhere
from tests.ops.select_tokens.test_tokens import FP8_TOLERANCE


def cache_of(pages, page_size):
    return ks.IndexCache.empty(pages, page_size, format="mxfp4_index")


def test_the_68_byte_layout(device):
    cache, key = cache_of(2, 2), torch.zeros(1, 128)
    key[0, [0, 1, 2, 33, 127]] = torch.tensor([6.0, -0.5, 1.5, 7.0, -0.75])
    cache.write(ints(3), key)
    wanted = bytearray(2 * 68)
    wanted[64:66], wanted[64 + 16], wanted[127] = [0x97, 0x03], 0x60, 0xF0  # 7 takes a scale of 2, and rounds to 4
    wanted[132:] = [127, 128, 114, 124]  # a scale is at least 1e-4
    assert page_bytes(cache, 1) == wanted
    assert ks.IndexCache(cache.buffer).format == "mxfp4_index"
    assert cache.read(ints(3))[0, [0, 1, 2, 33, 127]].tolist() == [6.0, -0.5, 1.5, 8.0, -0.75]


def test_every_rounding_boundary(device):
    exact = torch.tensor(mxfp4_index.MAGNITUDES)
    halfway, even = (exact[1:] + exact[:-1]) / 2, exact[[0, 2, 2, 4, 4, 6, 6]]
    values = torch.cat([exact, halfway, halfway * (1 + 2**-23), halfway * (1 - 2**-23), torch.zeros(3)])
    wanted = torch.cat([exact, even, exact[1:], exact[:-1], torch.zeros(3)])
    cache, gains = cache_of(1, 1), torch.tensor([1.0, -1.0, 2.0**-9, -(2.0**40)])[:, None]
    cache.write(ints(0), (values * gains).view(1, 128))
    assert torch.equal(cache.read(ints(0)), (wanted * gains).view(1, 128))


def test_groups_of_any_size_score_as_they_read_and_a_nan_spoils_its_key(device):
    cache, batch, keys = cache_of(2, 64), ks.Batch(ints(1, 7, 0)[None], ints(150)), torch.randn(128, 4, 32)
    keys *= 2.0 ** (torch.randint(-12, 13, (128, 4, 1)) + torch.randint(60, (128, 1, 1)))
    keys[64, 2, 5], keys[65, 0, 0] = math.nan, math.inf
    write_anywhere(cache, torch.arange(128), keys.flatten(1))
    queries = cache_of(1, 32)  # rounded as the model rounds them, which quantising must keep
    write_anywhere(
        queries, torch.arange(32), torch.randn(32, 128) * torch.tensor([1, 40, 0.1, 3]).repeat_interleave(32)
    )
    q, weights = queries.read(torch.arange(32))[None], torch.rand(1, 32)
    got = ks.index_scores(q.bfloat16(), weights, cache, batch)[0]
    stored = cache.read(torch.cat([torch.arange(66, 128), torch.arange(22)])).double()
    wanted = (stored @ q[0].double().T).relu() @ weights[0].double()
    assert relative_error(torch.cat([got[2:64], got[128:150]]) / wanted, torch.ones(84)) < FP8_TOLERANCE
    assert got[:2].isnan().all()
    assert (got[64:128] == -math.inf).all()
    best = ks.block_scores(q[:, :2].bfloat16(), cache, batch, block_size=64)[0, :, 0]
    assert relative_error(best, (stored[:62] @ q[0, :2].double().T).amax(0)) < 1e-5
