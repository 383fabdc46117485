"""One request's selections and attention outputs in every layer of a running engine, on any device."""

import collections
import hashlib
from unittest import mock

import torch

_NEW_TOKENS = 4


def digests_alone_and_among(engine, length, others):
    """Twice {(layer, what): a hash of all the request's rows}. The engine must run eagerly, and cache no prefixes."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner as Runner

    ours = AttentionBackendEnum.FLASH_ATTN_MLA_SPARSE.get_class().get_impl_cls()
    attend, prepare, step = ours.forward_mqa, Runner.prepare_inputs, {}

    def preparing(*arguments, **keywords):
        batch = prepare(*arguments, **keywords)
        starts = batch.query_start_loc_np.tolist()
        step["rows"] = {name.partition("-")[0]: slice(*starts[n : n + 2]) for n, name in enumerate(batch.req_ids)}
        step["most"] = max(step.get("most", 0), len(batch.req_ids) * (watched in step["rows"]))
        return batch

    def attending(impl, q, cache, metadata, layer):
        out, lse = attend(impl, q, cache, metadata, layer)
        if rows := step["rows"].get(watched):
            for what, tensor in (("selection", impl.topk_indices_buffer), ("output", out)):
                hashes[layer.layer_name, what].update(tensor[rows].contiguous().view(torch.uint8).cpu().numpy())
        return out, lse

    found = []
    with (
        mock.patch.object(ours, "forward_mqa", attending),
        mock.patch.object(Runner, "prepare_inputs", preparing),
    ):
        for company in ([], others):
            hashes = collections.defaultdict(hashlib.sha256)
            for seed, tokens in enumerate(company):
                engine.add(engine.prompt(tokens, seed), 4 * _NEW_TOKENS)
            watched = engine.add(engine.prompt(length, "watched"), _NEW_TOKENS)
            engine.finish()
            found.append({key: one.hexdigest() for key, one in hashes.items()})
    assert step["most"] == len(others) + 1
    return found
