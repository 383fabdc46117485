"""Keys that are not finite, and gradients that are too small for fp16."""

import math

import pytest
import torch

import keysieve as ks
from keysieve import reference
from tests.helpers import FP8, filled, ints, relative_error, same_bits
from tests.ops.gradients.problems import gradients_of

LENGTH, ROWS = 40, 16


def spoil(buffer, position, dim, value):
    buffer[position // 8, position % 8, ..., dim] = value


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize(
    ("part", "dim", "value", "window"),
    [
        ("k", 1, math.nan, None),
        ("v", 1, math.nan, None),
        ("v", 1, -math.inf, 4),
        ("k", 1, math.inf, 4),
        ("latent", 1, math.nan, None),
        ("latent", -1, math.nan, 4),
    ],
)
def test_a_key_spoils_only_the_rows_that_see_it(device, part, dim, value, window, batch_invariant):
    """It is the last row's own key, or with a window the first row's oldest."""
    shapes = {"latent": (5, 8, 512)} if part == "latent" else dict.fromkeys("kv", (5, 8, 1, 16))
    inputs = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    inputs["q"] = torch.randn(ROWS, 2, shapes[part][-1]).bfloat16()
    batch = ks.Batch(torch.arange(5)[None], ints(LENGTH))

    def attend(q, latent=None, **kv):
        cache = ks.KVCache(**kv) if kv else ks.LatentCache(latent)
        return ks.paged_attention(q, cache, batch, scale=0.1, window=window, batch_invariant=batch_invariant)

    clean, d_results, clean_gradients = gradients_of(attend, inputs)
    position, row = (LENGTH - 1, ROWS - 1) if window is None else (LENGTH - ROWS - window + 1, 0)
    spoil(inputs[part], position, dim, value)
    state, _, gradients = gradients_of(attend, inputs, d_results)
    others = torch.arange(ROWS) != row
    for got, wanted in zip([*state, gradients["q"]], [*clean, clean_gradients["q"]], strict=True):
        assert torch.equal(got[others], wanted[others])
    assert not gradients["q"][row].isfinite().all()
    if window is not None:
        unseen = slice(position + window, LENGTH)
        assert all(gradients[name].flatten(0, 1)[unseen].isfinite().all() for name in shapes)


@pytest.mark.parametrize("rows", [ROWS, 600])
@pytest.mark.parametrize("format", ["fp8_v32", "fp8_v4", "fp8_nope", "e4m3", "bf16", "kv", "kv in e4m3"])
@pytest.mark.slow
def test_in_every_format_the_last_key_spoils_only_the_last_row(real_device, format, rows):
    if format.startswith("kv"):
        cache = ks.KVCache.empty(10, 64, 1, 128, dtype=torch.bfloat16 if format == "kv" else FP8)
    else:
        width = {"fp8_v32": 656, "fp8_v4": 584, "fp8_nope": 528}.get(format, 576)
        cache = ks.LatentCache.empty(10, 64, width, format=format)
    q, batch = torch.randn(rows, 4, filled(cache).dim).bfloat16(), ks.Batch(torch.arange(10)[None], ints(630))
    window = None if q.is_cuda else 20
    clean = ks.paged_attention(q, cache, batch, scale=0.05, window=window).out
    spoiled = torch.full((1, cache.dim), math.inf)
    cache.write(ints(629), *([spoiled[None]] * 2 if format.startswith("kv") else [spoiled]))
    got = ks.paged_attention(q, cache, batch, scale=0.05, window=window).out
    assert same_bits(got[:-1], clean[:-1])
    assert got[-1].isnan().all()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("part", ["index", "k"])
def test_in_the_indexers_loss_too(device, part, weighted):
    q, index_q, k, index = (torch.randn(ROWS, 1, 16).bfloat16() for _ in range(4))
    keys, batch = {"k": k, "index": index}, ks.Batch.packed(ints(0, ROWS))
    inputs = {"index_q": index_q} | ({"weights": torch.rand(ROWS, 1)} if weighted else {})

    def loss(index_q, weights=None):
        teacher = q, ks.KVCache(k[:, None], k[:, None]), batch
        return [ks.indexer_loss(index_q, weights, ks.IndexCache(index), *teacher, scale=0.1)]

    (clean,), d_results, clean_gradients = gradients_of(loss, inputs)
    keys[part][-1, 0, 3] = math.nan
    (got,), _, gradients = gradients_of(loss, inputs, d_results)
    assert torch.equal(got[:-1], clean[:-1])
    assert got[-1].isnan()
    for name in inputs:
        assert torch.equal(gradients[name][:-1], clean_gradients[name][:-1])


@pytest.mark.parametrize("size", [1e-5, 1e3])
@pytest.mark.parametrize("operation", ["sparse", "paged", "block"])
def test_fp16_gradients_are_as_exact_as_rounding_leaves_them(kernels, operation, size):
    """With 2,048 keys, a logit's gradient is a few thousand times smaller than `d_out`."""
    pages, rows, dim = (4, 1, 128) if kernels.startswith("emulated") else (16, 3, 128)
    inputs = {name: torch.randn(pages, 128, 1, dim).half() for name in "kv"} | {"q": torch.randn(rows, 4, dim).half()}
    slots, table = torch.arange(128 * pages).expand(rows, -1), torch.arange(pages).expand(rows, -1)
    batch = ks.Batch(table, ints(*[128 * pages] * rows))
    d_results = [(size * torch.randn(rows, 4, dim)).half(), torch.zeros(rows, 4)]

    def ours(q, k, v):
        keys = {"sparse": [slots], "paged": [batch], "block": [batch, table]}[operation]
        return getattr(ks, f"{operation}_attention")(q, ks.KVCache(k, v), *keys, scale=dim**-0.5)

    def definition(q, k, v):
        return reference.sparse_attention(q, [(ks.KVCache(k, v), slots.cpu())], dim**-0.5)

    found = gradients_of(ours, inputs, d_results)[2]
    with torch.device("cpu"):
        exact = gradients_of(definition, {name: one.cpu().float() for name, one in inputs.items()}, d_results)[2]
    for name, wanted in exact.items():
        assert relative_error(found[name].cpu(), wanted) < 1.1 * relative_error(wanted.half(), wanted) + 1e-3, name
