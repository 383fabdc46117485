"""Which wide FP8 prefills the plugins keep, against the recorded times."""

import re
from statistics import geometric_mean

from benchmarks.recorded import rows_of, speed
from keysieve.integrations.engines.crossover import loses_to_prefill_kernels


def test_at_the_rows_and_heads_that_we_keep_we_were_ahead():
    kept = {}
    for row in rows_of("attention-wide-fp8"):
        rows, heads, keys = map(int, re.findall(r"\d+", row["shape"]))
        assert loses_to_prefill_kernels(rows, heads)
        assert loses_to_prefill_kernels(rows, heads, keys + (1 << 17))
        if not loses_to_prefill_kernels(rows, heads, keys):
            kept.setdefault((rows, heads), []).append(speed(row))
    assert list(kept) == [(2048, 64), (2048, 128), (8192, 64)]
    assert min(map(geometric_mean, kept.values())) > 1
