"""The parameters and back ends of `indexer_loss`."""

from typing import Any

from keysieve.batch.parameter import BATCH
from keysieve.caches.index import IndexCache
from keysieve.caches.kv import kv_cache
from keysieve.caches.latent import LatentCache
from keysieve.caches.write import key_cache
from keysieve.ops.indexer_loss.in_torch import InTorch
from keysieve.ops.indexer_loss.portable import OnKernels
from keysieve.ops.indexer_loss.tiled import Loss, Results
from keysieve.runtime.backends import in_torch, reference
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Array, Group, Leaf, Option


def loss_of(*arguments: Any) -> Loss:
    on_kernels = OnKernels(*arguments)
    return on_kernels if on_kernels.serves() else InTorch(*arguments)


def _forward(*arguments: Any) -> None:
    loss_of(*arguments[:-1]).forward(arguments[-1])


def _loss(name: str, cache: Group) -> Operation:
    """Its caller has checked the arguments, and given `slots` an axis of KV heads."""
    totals = dict.fromkeys(Results._fields[1:], Array("rows _", written=True))
    parameters: dict[str, Leaf | Group] = {
        "index_q": Array("rows _ _"),
        "weights": Array("rows _", optional=True),
        "index_cache": key_cache(IndexCache, "index_pages"),
        "q": Array("rows _ _"),
        "cache": cache,
        "batch": BATCH,
        "slots": Array("rows _ _", optional=True),
        "scale": Option(float),
        "lse": Array("rows _", optional=True),
        "block_size": Option(int, optional=True),
        "out": Group(Results, {"loss": Array("rows", written=True), **totals}),
    }
    return Operation(name, parameters, lambda *_: None, [in_torch(_forward), reference(_forward)])


LOSS_LATENT = _loss("indexer_loss_latent", key_cache(LatentCache))
LOSS_KV = _loss("indexer_loss_kv", kv_cache())
