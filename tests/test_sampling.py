"""CI's sample leaves no case out for good, and follows a change."""

import re

import pytest

from tests import sampling


@pytest.mark.parametrize("count", [1, 5, 6, 7, 50])
def test_six_rotations_take_every_case(count):
    taken = [sampling.sample(range(count), rotation=1000 + step) for step in range(6)]
    assert {case for some in taken for case in some} == set(range(count))
    assert {len(some) for some in taken} == {-(-count // 6)}


def test_a_changed_kernel_brings_its_own_tests_and_a_shared_header_all():
    def owned(name):
        return sampling.owned_by(["README.md", sampling.KERNELS + name])

    assert owned("sm90/attention_bwd/bwd_dq.cu") == (
        "tests/ops/gradients",
        "tests/runtime/test_compile_sm90.py::test_gradients",
    )
    assert "tests/ops/select_blocks" in owned("sm90/token_scores/scheduler.cuh")
    assert "tests/ops" in owned("include/pipeline.cuh")
    assert sampling.owned_by(["docs/api.md"]) == ()


def test_the_owners_name_kernels_and_tests_that_exist():
    kernels = [path.as_posix() for path in (sampling.ROOT / sampling.KERNELS).rglob("*")]
    for part, tests in sampling.OWNERS.items():
        assert any(part in name for name in kernels), part
        for path, _, name in (one.partition("::") for one in tests):
            place = sampling.ROOT / "tests" / path
            assert f"def {name}" in place.read_text("utf-8") if name else place.exists(), (path, name)
    compiled = re.findall(r"def (test_\w+)", (sampling.ROOT / "tests/runtime/test_compile_sm90.py").read_text("utf-8"))
    owned = tuple(one.partition("::")[2] for tests in sampling.OWNERS.values() for one in tests if "::" in one)
    assert [name for name in compiled if not name.startswith(owned)] == []
