"""Finding how a layer applies RoPE, by giving it made-up angles. Models pair their dims in several ways, or in part."""

from typing import NamedTuple

import torch
from torch import Tensor

from keysieve.integrations.transformers.dense.decoder import Visit
from keysieve.integrations.transformers.dense.indexer import UNROTATED

_TOKENS = 256


class Rotation(NamedTuple):
    """Dims `pairs[i]` = (a, b) of a head become (a cos - b sin, b cos + a sin), with the angle in `columns[i]`."""

    pairs: Tensor
    columns: Tensor


def heads_of(visit: Visit, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The queries and keys [tokens, heads, dim] of `hidden` [tokens, hidden_size], under these cos and sin."""
    found = []

    def attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        found.extend([q[0].float(), k[0].float()])
        return q

    angles = tuple(one.expand(1, len(hidden), visit.angles[0].shape[1]) for one in (cos, sin))
    positions = {"position_ids": torch.arange(len(hidden), device=hidden.device)[None]}
    visit.run(
        attention, hidden[None], position_embeddings=angles, **positions if "position_ids" in visit.arguments else {}
    )
    return found[0], found[1]


def rotation_of(visit: Visit) -> Rotation:
    """Dims that do not turn are paired among themselves."""
    hidden, like = visit.hidden[0, -_TOKENS:], visit.angles[0]
    zero, one = like.new_zeros(()), like.new_ones(())
    # A quarter turn takes (a, b) to (-b, a).
    plain, turned = (heads_of(visit, hidden, *angles)[1].flatten(0, 1) for angles in ((one, zero), (zero, one)))
    plain, turned = (torch.nn.functional.normalize(keys, dim=0) for keys in (plain, turned))
    likeness = turned.T @ plain
    dims, partners = torch.arange(len(likeness), device=like.device), likeness.abs().argmax(1)
    # Token c has a cosine of 0 in column c, which clears the dims that read that column.
    cos = 1 - torch.eye(like.shape[1], dtype=like.dtype, device=like.device)
    cleared = (heads_of(visit, hidden[-1].expand(len(cos), -1), cos, zero)[1] == 0).all(1)
    turns = (cleared.sum(0) == 1) & (partners != dims) & (partners[partners] == dims)
    turns &= turns[partners]
    firsts = dims[turns & (likeness[dims, partners] < 0)]
    others = dims[~turns][: int((~turns).sum()) // 2 * 2].view(-1, 2)
    pairs = torch.cat([torch.stack([firsts, partners[firsts]], 1), others])
    return Rotation(pairs, torch.cat([cleared.int().argmax(0)[firsts], others.new_full((len(others),), UNROTATED)]))
