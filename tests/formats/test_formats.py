"""Naming a cache's format, and adding one."""

import copy

import pytest
import torch

import keysieve as ks
from keysieve import formats
from keysieve.formats import base
from keysieve.formats.packed import PackedFormat
from tests.helpers import batch_of, filled, relative_error
from tests.ops.attention.test_sparse import checked


def raw(width):
    return torch.zeros(2, 4, 1, width, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("kind", "buffer", "name"),
    [
        (ks.IndexCache, raw(132), "fp8_index"),
        (ks.IndexCache, torch.zeros(2, 4, 132).half(), "fp16"),
        (ks.LatentCache, raw(656), "fp8_v32"),
        (ks.LatentCache, raw(584), "fp8_v4"),
        (ks.LatentCache, raw(584)[:, :, 0], "fp8_v4"),
        (ks.LatentCache, torch.zeros(2, 4, 576).bfloat16(), "bf16"),
    ],
)
def test_a_buffer_names_its_format(kind, buffer, name):
    assert kind(buffer).format == kind(buffer, format=name).format == kind(buffer, name).format == name


def test_empty_takes_a_format():
    assert ks.LatentCache.empty(2, format="fp8_v4").buffer.shape == (2, 64, 1, 584)
    assert ks.LatentCache.empty(2, width=512, format="bf16").buffer.shape == (2, 64, 512)
    assert ks.IndexCache.empty(2, 4, 16, format="e4m3", scale=2.0).buffer.dtype == torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ks.Unsupported, "format is 'fp4'; it takes .*'fp8_v32'", lambda: ks.LatentCache(raw(656), "fp4")),
        (ks.Unsupported, "format is 'fp8_v4'", lambda: ks.IndexCache(raw(132), format="fp8_v4")),
        (ValueError, "buffer has 656 bytes a token; it takes 584", lambda: ks.LatentCache(raw(656), "fp8_v4")),
        (TypeError, "buffer has dtype uint8; it takes bfloat16", lambda: ks.LatentCache(raw(656), "bf16")),
        (TypeError, "format is a int", lambda: ks.LatentCache(raw(656), 656)),
        (ValueError, "width is 656; it takes 584 bytes", lambda: ks.LatentCache.empty(1, 4, 656, format="fp8_v4")),
    ],
)
def test_a_format_that_does_not_fit_is_refused(error, message, call):
    with pytest.raises(error, match=message):
        call()


@pytest.fixture
def register(monkeypatch):
    """All that a new format's module does. It lasts for one test."""
    monkeypatch.setattr(base, "_FORMATS", dict(base._FORMATS))
    monkeypatch.setattr(
        base,
        "_SERVED",
        {
            holder: {dtype: copy.copy(group) for dtype, group in served.items()}
            for holder, served in base._SERVED.items()
        },
    )
    return formats.register


def test_a_new_format_needs_only_its_own_module(device, register):
    layout = base.Layout(448, 64, 64, record=608, tail_at=480, scale_plane=0, scale_at=448, scale_stride=608)
    register(PackedFormat("fp8_new", "latent", 608, layout))
    cache, keys = ks.LatentCache.empty(2, 8, format="fp8_new"), torch.randn(16, 512)
    cache.write(torch.arange(16), keys)
    assert ks.LatentCache(cache.buffer).format == "fp8_new"
    assert relative_error(cache.read(torch.arange(16)), keys) < 2**-4
    q, slots = torch.randn(1, 4, 512).bfloat16(), torch.randperm(16)[None]
    checked(q, cache, slots)
    assert "sm90" in ks.explain(ks.sparse_attention, q, cache, slots, scale=1.0).declined


def test_a_format_that_no_kernel_reads_is_refused_by_name(kernels, register):
    layout = base.Layout(128, 32, 0, record=128, tail_at=128, scale_plane=128, scale_at=0, scale_stride=4)
    register(PackedFormat("fp8_by_32", "index", 132, layout._replace(exponent_scales=True)))
    with pytest.raises(ValueError, match="may be fp8_index or fp8_by_32; give format="):
        ks.IndexCache(raw(132))
    cache, (batch, _) = filled(ks.IndexCache.empty(1, format="fp8_by_32")), batch_of([(9, 1)], 64)
    with pytest.raises(ks.Unsupported, match="portable: it does not read the format fp8_by_32"):
        ks.index_scores(torch.zeros(1, 32, 128).bfloat16(), torch.zeros(1, 32), cache, batch)
