"""The portable path beside the tuned one, on the other suites' shapes. On an H100 it runs code built for sm_80."""

import os
from collections.abc import Callable, Iterator
from unittest import mock

from benchmarks import attention, blocks, gqa, indexer, topk
from benchmarks.timing import Case, each
from keysieve.runtime.gpu import PORTABLE_VARIABLE

SUITES = {
    "indexer": indexer.cases,
    "attention": attention.cases,
    "attention-fp8": attention.packed_prefill_cases,
    "topk": topk.cases,
    "blocks": blocks.cases,
    "blocks-fp8": blocks.fp8_cases,
    "gqa": gqa.cases,
    "gqa-fp8": gqa.fp8_cases,
    "gqa-tokens": gqa.token_cases,
}


def _portably(call: Callable[[], object]) -> None:
    with mock.patch.dict(os.environ, {PORTABLE_VARIABLE: "1"}):
        call()


def _beside_tuned(suite: str, case: Case) -> Case:
    calls, others = each(_portably, case.calls), {"keysieve_tuned": lambda: case.calls}
    return Case(f"{suite}: {case.shape}", calls, lambda: _portably(case.check), case.floor, others)


def cases() -> Iterator[Case]:
    return (_beside_tuned(suite, case) for suite, make in SUITES.items() for case in make())
