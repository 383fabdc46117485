"""One layer on a user's own tensors, set against dense attention."""

import functools
import math

import torch
from rich.progress import Progress
from torch import Tensor

import keysieve as ks
from keysieve.testing.kernels import kernel_names
from keysieve.testing.outcome import Outcome, check_attention, check_selection, relative_error, timed
from keysieve.testing.trace_file import Trace, attention_of, index_of

_DENSE_LOGITS_AT_ONCE = 1 << 24


def _dense(trace: Trace, positions: Tensor, progress: Progress) -> tuple[Tensor, float]:
    """Dense causal attention in fp32, and the mean share of its weight that falls on `positions`."""
    (rows, heads, _), (tokens, kv_heads, _) = trace.q.shape, trace.k.shape
    keys, values, outs, kept = trace.k.float(), trace.v.float(), [], 0.0
    order = torch.arange(tokens, device=keys.device)
    step = max(1, _DENSE_LOGITS_AT_ONCE // (heads * tokens))
    for first in progress.track(range(0, rows, step), description="Dense attention"):
        q = trace.q[first : first + step].float().unflatten(1, (kv_heads, -1))
        future = order > order[tokens - rows + first :][: len(q), None, None, None]
        weights = (trace.scale * torch.einsum("rghd,tgd->rght", q, keys)).masked_fill(future, -math.inf).softmax(-1)
        outs.append(torch.einsum("rght,tgd->rghd", weights, values).flatten(1, 2))
        chosen = positions[first : first + step, None].long().expand(-1, heads, -1)
        kept += float((weights.flatten(1, 2).gather(2, chosen.clamp(min=0)) * (chosen >= 0)).sum())
    return torch.cat(outs), kept / (rows * heads)


def run_trace(name: str, trace: Trace, k: int, progress: Progress) -> Outcome:
    rows, tokens, device = len(trace.q), len(trace.v), trace.q.device
    outcome = Outcome(f"{name}: {rows:,} queries over {tokens:,} keys, k = {k:,}", trace.scale, trace.scale_from)
    index_q, weights, index, batch = index_of(trace)
    q, cache = attention_of(trace)

    task = progress.add_task("Sparse attention", total=3)
    select = functools.partial(ks.select_tokens, index_q, weights, index, batch, k)
    (positions, slots, _), outcome.microseconds["score and select"] = timed(select, device)
    assert positions is not None
    assert slots is not None
    progress.advance(task)
    attend = functools.partial(ks.sparse_attention, q, cache, slots, scale=trace.scale)
    state, outcome.microseconds["attend and reduce"] = timed(attend, device)
    outcome.kernels = kernel_names(select, attend)
    progress.advance(task)
    check_selection(outcome, index_q, weights, index, batch, positions)
    check_attention(outcome, q, [(cache, slots)], trace.scale, None, state.out)
    progress.advance(task)
    dense, mass = _dense(trace, positions, progress)

    error = relative_error(state.out, dense if trace.dense_out is None else trace.dense_out)
    outcome.figures = {"mass_kept": mass, "dense_error": error}
    outcome.tensors = {"positions": positions, "out": state.out, "lse": state.lse}
    return outcome
