"""The byte layouts, which are stored data and must never change, and the quantisers."""

import math
import struct

import pytest
import torch

import keysieve as ks
from keysieve.formats.quantization import quantize
from tests.helpers import FP8, captured, ints, relative_error, same_bits, write_anywhere

CACHES = {
    "index 132": lambda: ks.IndexCache.empty(3, 5),
    "index bf16": lambda: ks.IndexCache.empty(3, 5, 96, dtype=torch.bfloat16),
    "index e4m3": lambda: ks.IndexCache.empty(3, 5, dtype=FP8, scale=0.03),
    "latent 656": lambda: ks.LatentCache.empty(3, 5, 656),
    "latent 584": lambda: ks.LatentCache.empty(8, 2, 584),
    "latent 576": lambda: ks.LatentCache.empty(3, 5, 576),
    "latent 528": lambda: ks.LatentCache.empty(3, 5, 528),
    "latent e4m3": lambda: ks.LatentCache.empty(3, 5, 576, format="e4m3", scale=0.03),
    "index 68": lambda: ks.IndexCache.empty(3, 5, format="mxfp4_index"),
}
E4M3_448, E4M3_224, E4M3_MINUS_112 = 0x7E, 0x76, 0xEE


def page_bytes(cache, page):
    return bytes(cache.buffer[page].flatten().tolist())


def bf16_bytes(value):
    return struct.pack("f", value)[2:]


def test_the_index_layout(device):
    cache, key = ks.IndexCache.empty(2, 4), torch.zeros(1, 128)
    key[0, :3] = torch.tensor([896.0, 448.0, -224.0])
    cache.write(ints(6), key)
    wanted = bytearray(4 * 132)
    wanted[256:259] = [E4M3_448, E4M3_224, E4M3_MINUS_112]
    wanted[512 + 8 : 512 + 12] = struct.pack("f", 2.0)
    assert page_bytes(cache, 1) == wanted
    assert not any(page_bytes(cache, 0))


def test_the_656_byte_layout(device):
    cache, key = ks.LatentCache.empty(2, 2, 656), torch.zeros(1, 576)
    key[0, [0, 128, 256, 511, 512, 575]] = torch.tensor([448.0, 896.0, 1344.0, 224.0, 1.5, -2.0])
    cache.write(ints(3), key)
    record = bytearray(656)
    record[0] = record[128] = record[256] = record[511] = E4M3_448
    record[512:530] = struct.pack("4f", 1.0, 2.0, 3.0, 0.5) + bf16_bytes(1.5)
    record[654:] = bf16_bytes(-2.0)
    assert page_bytes(cache, 1) == bytes(656) + record


def test_the_528_byte_layout(device):
    cache, key = ks.LatentCache.empty(2, 2, format="fp8_nope"), torch.zeros(1, 512)
    key[0, [0, 128, 256, 511]] = torch.tensor([448.0, 896.0, 1344.0, 224.0])
    cache.write(ints(3), key)
    record = bytearray(512) + struct.pack("4f", 1.0, 2.0, 3.0, 0.5)
    record[0] = record[128] = record[256] = record[511] = E4M3_448
    assert page_bytes(cache, 1) == bytes(528) + record
    with pytest.raises(ks.Unsupported, match=r"as DeepSeek-V4\.1's latents do too; give format='fp8_nope'"):
        ks.LatentCache(cache.buffer)


def test_the_584_byte_layout(device):
    cache, key = ks.LatentCache.empty(2, 2, 584), torch.zeros(1, 512)
    key[0, 0:448:64] = torch.tensor([448.0, 896.0, 1792.0, 224.0, 448.0, 448.0, 480.0])
    key[0, 448] = 1.5
    cache.write(ints(3), key)
    wanted = bytearray(2 * 584)
    wanted[576 : 576 + 448 : 64] = [E4M3_448] * 6 + [0x77]  # 480 takes a scale of 2, and 240
    wanted[576 + 448 : 576 + 450] = bf16_bytes(1.5)
    wanted[1152 + 8 : 1152 + 15] = [127, 128, 129, 126, 127, 127, 128]
    assert page_bytes(cache, 1) == wanted
    assert cache.buffer.stride(0) == 3 * 576


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("power_of_two", [False, True])
def test_write_then_read(device, kind, power_of_two):
    cache, slots = CACHES[kind](), torch.tensor([14, -1, 0, 7, 2**33, 16, 3])
    keys = torch.randn(cache.dim, 7).bfloat16().T
    cache.write(slots, keys, power_of_two_scales=power_of_two)
    got, kept = cache.read(slots), [0, 2, 3, 6]
    half_a_step = {"bf16": 0, "mxfp4_index": 2**-2}.get(cache.format, 2**-4)
    assert relative_error(got[kept], keys[kept]) <= half_a_step
    assert not got[[1, 4, 5]].any()
    assert not cache.read(ints(1, 2, 4, 5, 6, 8, 13)).any()
    assert cache.read(slots[:6].view(2, 3)).shape == (2, 3, cache.dim)


@pytest.mark.parametrize("kind", CACHES)
def test_the_kernels_write_the_bytes_that_the_cpu_writes(kernels, kind):
    cache = CACHES[kind]()
    keys = torch.randn(15, cache.dim) * torch.logspace(-8, 6, 15)[:, None] * (3 * torch.randn(15, cache.dim)).exp()
    cache.write(torch.arange(15), keys)
    with torch.device("cpu"):
        wanted = CACHES[kind]()
        write_anywhere(wanted, torch.arange(15), keys.cpu())
    assert same_bits(cache.buffer.cpu(), wanted.buffer)


def test_every_e4m3_rounding_boundary(device):
    exact = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    halfway = (exact[1:] + exact[:-1]) / 2
    values = torch.cat([exact, halfway, halfway * (1 + 2**-23), halfway * (1 - 2**-23), torch.tensor([1e9, 3e38])])
    values = torch.cat([values, -values])[:, None]
    cache = ks.IndexCache.empty(1, 6, 169, dtype=FP8)
    cache.write(torch.arange(6), values.view(6, 169))
    assert same_bits(cache.buffer.flatten(), values.flatten().clamp(-448, 448).to(FP8))


def test_e4m3_has_no_infinity_so_that_is_stored_as_nan(device):
    cache = ks.IndexCache.empty(1, 1, 3, dtype=FP8)
    cache.write(ints(0), torch.tensor([[math.inf, -math.inf, 2.0]]))
    assert cache.buffer.view(torch.uint8).flatten().tolist() == [0x7F, 0x7F, 0x40]


@pytest.mark.parametrize("kind", ["index 132", "latent 656", "latent 584"])
def test_a_nan_spoils_only_its_own_token(device, kind):
    cache = CACHES[kind]()
    keys = torch.ones(3, cache.dim)
    keys[1, 0] = math.nan
    cache.write(ints(0, 1, 2), keys)
    got = cache.read(ints(0, 1, 2))
    assert got[1, 0].isnan()
    torch.testing.assert_close(got[[0, 2]], keys[[0, 2]], rtol=2**-22, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, FP8])
def test_a_kv_cache_in_vllms_layout(device, dtype):
    memory = torch.zeros(3, 2, 4, 64, dtype=dtype)  # [pages, kv_heads, page_size, K then V]
    k, v = memory.transpose(1, 2).split(32, -1)
    cache = ks.KVCache(k, v, *((0.5, 0.25) if dtype == FP8 else ()))
    keys, values = torch.randint(-7, 8, (2, 3, 2, 32)).float()
    cache.write(ints(5, -1, 11), keys, values)
    got_keys, got_values = cache.read(ints(5, 11))
    assert torch.equal(got_keys, keys[[0, 2]])
    assert torch.equal(got_values, values[[0, 2]])
    assert torch.equal(memory[1, :, 1, 32:].float() * cache.v_scale, values[0])
    assert memory.float().count_nonzero() == keys[[0, 2]].count_nonzero() + values[[0, 2]].count_nonzero()


def test_a_write_replays_in_a_graph(gpu):
    cache, slots, keys = ks.LatentCache.empty(2, 4), ints(-1, -1), torch.ones(2, 576)
    graph, _ = captured(lambda: cache.write(slots, keys))
    assert not cache.buffer.any()
    slots.copy_(ints(5, -1))
    graph.replay()
    assert cache.read(torch.arange(8)).sum(1).round().tolist() == [0, 0, 0, 0, 0, 576, 0, 0]


@pytest.mark.parametrize("power_of_two", [False, True])
def test_quantized_queries_carry_their_scale_in_the_weights(device, power_of_two):
    q, weights = torch.randn(11, 3, 96).bfloat16().transpose(0, 1), torch.randn(3, 11)
    codes, folded = ks.quantize_index_queries(q, weights, power_of_two_scales=power_of_two)
    wanted, scales = quantize(q.cpu(), power_of_two)
    assert same_bits(codes.cpu(), wanted)
    assert same_bits(folded.cpu(), weights.cpu() * scales)
    assert relative_error(codes.float() * folded[..., None], q * weights[..., None]) < 2**-4


def test_on_a_cpu_fp32_caches_keep_every_bit():
    slots, keys = torch.arange(4), torch.randn(4, 512)
    latents, index = ks.LatentCache(torch.zeros(2, 2, 512)), ks.IndexCache.empty(2, 2, 8, dtype=torch.float32)
    latents.write(slots, keys)
    index.write(slots, keys[:, :8])
    assert torch.equal(ks.sparse_attention(keys[None, :1], latents, slots[None, 3:], scale=1.0).out[0, 0], keys[3])
    scores = ks.block_scores(torch.eye(8)[None], index, ks.Batch(slots[None, :2], slots[3:] + 1), block_size=1)
    assert torch.equal(scores[0], keys[:, :8].T)


def test_on_a_gpu_fp32_caches_are_refused(gpu):
    for make in (ks.IndexCache, ks.LatentCache, lambda buffer: ks.KVCache(buffer[None], buffer[None])):
        with pytest.raises(TypeError, match="has dtype float32"):
            make(torch.zeros(1, 1, 512))
