"""The docs' examples run, their links resolve, and their tables match the recorded results."""

import re
import runpy

import pytest

from benchmarks import attention, blocks, gqa, indexer, layer, report, topk
from benchmarks.recorded import rows_of
from tests.processes import forked

EXAMPLES = {
    page.name: "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)) for page in report.PAGES
}
EXAMPLES |= {program.name: program.read_text("utf-8") for program in sorted((report.ROOT / "examples").glob("*.py"))}
LONG = ("fine_tune.py", "grpo.py", "megatron_training.py", "retrofit.py")  # each has a test of its own


def anchor_of(heading):
    """GitHub's rule: lower case, no punctuation but hyphens, and hyphens for spaces."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


@pytest.mark.parametrize("name", [name for name, code in EXAMPLES.items() if code and name not in LONG])
def test_the_examples_run(name):
    assert forked(exec, EXAMPLES[name], {"__name__": "__main__"}).exception() is None


def test_in_a_short_fine_tuning_the_indexers_recall_rises():
    before, *after = runpy.run_path(str(report.ROOT / "examples" / "fine_tune.py"))["main"](steps=6)
    assert min(after) > before + 0.1


@pytest.mark.parametrize("page", [*report.PAGES, report.ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_links_resolve(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [anchor_of(heading) for heading in headings]


@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_the_tables_are_current(page):
    assert page.read_text("utf-8") == report.rendered(page), "run `make docs`"


def test_every_benchmark_shape_is_recorded():
    assert len(rows_of("topk")) == len(topk.SHAPES)
    assert len(rows_of("indexer")) == len(indexer.DECODE + indexer.PREFILL)
    decodes = attention.DECODE + attention.DECODE_BF16 + attention.DECODE_V4
    assert len(rows_of("attention")) == len(decodes + attention.PREFILL)
    assert len(rows_of("blocks")) == len(blocks.PREFILL + blocks.DECODE)
    assert len(rows_of("gqa")) == len(gqa.BLOCK_DECODE + gqa.BLOCK_PREFILL + gqa.DENSE_DECODE)
    assert len(rows_of("layer")) == len(layer.MODELS) * len(layer.DECODE + layer.PREFILL)
