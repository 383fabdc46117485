"""Top-k of normal scores, with ordered positions and slots both written."""

from collections.abc import Iterator

import torch

import keysieve as ks
from benchmarks.timing import BYTES, PAGE_SIZE, Calls, Case, require, shuffled_table
from keysieve import reference
from keysieve.testing.outcome import some_rows

# rows, length, k
SHAPES = [
    (1, 8192, 2048),
    (1, 32768, 2048),
    (1, 131072, 2048),
    (1, 262144, 512),
    (1, 1048576, 2048),
    (8, 131072, 2048),
    (32, 32768, 2048),
    (32, 131072, 2048),
    (128, 65536, 2048),
    (256, 32768, 512),
    (8192, 2048, 512),
    (1024, 8192, 512),
    (8192, 17920, 512),
    (1024, 17920, 1024),
    (4096, 131072, 2048),
]


class Problem:
    """Scores, with the lengths, table and buffers of an engine's call."""

    def __init__(self, scores: torch.Tensor, k: int, lengths: torch.Tensor | None = None) -> None:
        rows, width = scores.shape
        self.scores, self.k, self.name = scores, k, f"{rows}x{width} k={k}"
        self.lengths = torch.full((rows,), width, dtype=torch.int32) if lengths is None else lengths
        self.table = shuffled_table(rows, width)
        self.out = ks.Selection(*torch.empty(2, rows, k, dtype=torch.int32))

    def run(self, out: ks.Selection | None = None, **more) -> None:
        paging = {"lengths": self.lengths, "page_table": self.table, "page_size": PAGE_SIZE}
        ks.topk(self.scores, self.k, out=out or self.out, **paging, **more)

    def check(self, **more) -> None:
        self.out.positions.fill_(-7)
        self.run(**more)
        rows = some_rows(len(self.scores))
        paging = {"lengths": self.lengths[rows], "page_table": self.table[rows], "page_size": PAGE_SIZE}
        wanted = reference.topk(self.scores[rows], self.k, **paging)
        require(torch.equal(self.out.positions[rows], wanted.positions), f"positions of {self.name}")
        require(torch.equal(self.out.slots[rows], wanted.slots), f"slots of {self.name}")

    def sglang(self) -> Calls:
        from sglang.kernels.ops.attention.dsv4 import topk as peer

        plan, (positions, slots, _) = peer.plan_topk_v2(self.lengths), self.out
        arguments = (self.scores, self.lengths, self.table, slots, PAGE_SIZE, plan, positions)
        return [lambda: peer.topk_transform_paged_v2(*arguments, deterministic=False)]

    def deepselect(self) -> Calls:
        from sglang.kernels.ops.attention.deep_select import topk_page_transform

        paging = {"page_table": self.table, "page_size": PAGE_SIZE, "end": self.lengths}
        return [lambda: topk_page_transform(self.scores, self.k, output_idx=self.out.slots, **paging)]


def case(rows: int, length: int, k: int) -> Case:
    problem = Problem(torch.randn(rows, length), k)
    others = {
        "keysieve_positions_only": lambda: [lambda: problem.run(ks.Selection(problem.out.positions))],
        "keysieve_slots_only": lambda: [lambda: problem.run(ks.Selection(slots=problem.out.slots))],
        "sglang": problem.sglang,
        "deepselect": problem.deepselect,
        "torch": lambda: [lambda: torch.topk(problem.scores, k, sorted=False)],
    }
    return Case(problem.name, [problem.run], problem.check, 4 * rows * (length + 2 * k) / BYTES, others)


def cases() -> Iterator[Case]:
    return (case(*shape) for shape in SHAPES)
