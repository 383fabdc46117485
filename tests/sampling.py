"""Which slow cases run without a GPU: a sixth that rotates with the commit, and all those of a changed kernel."""

import collections
import math
import os
import shutil
import subprocess
import zlib
from pathlib import Path

ROOT = Path(__file__).parents[1]
KERNELS = "src/keysieve/kernels/"
EVERYTHING = bool(os.environ.get("KEYSIEVE_TEST_EVERYTHING"))
ONE_IN = 6

_SM90 = "runtime/test_compile_sm90.py::test_"
_PORTABLE = ("runtime/test_compile_portable.py", "ops/test_portable.py")
_TOKENS = ("ops/select_tokens", *_PORTABLE, f"{_SM90}scoring", f"{_SM90}the_fallback")
_BLOCKS = ("ops/select_blocks", f"{_SM90}block_scoring")
_FORWARD = (
    "ops/attention",
    *_PORTABLE,
    *(_SM90 + one for one in ("attention", "query_groups", "leftover", "dequantising")),
)
_BACKWARD = ("ops/gradients", f"{_SM90}gradients")
# The tests that belong to a file under kernels/, by a part of its path. Any other file is shared, and has them all.
OWNERS = {
    "topk/": (
        "ops/topk",
        "runtime/test_compile.py",
        *_PORTABLE,
        f"{_SM90}selecting",
        f"{_SM90}finding",
        f"{_SM90}the_fallback",
    ),
    "sm90/token_scores/": _TOKENS + _BLOCKS,  # the block scorer has its tile scheduler
    **dict.fromkeys(
        ("token_scor", "token_selection", "fused_select/", "pruning/", "candidates", "forced_keys"), _TOKENS
    ),
    "token_scores/spans": ("compat",),
    "block_scor": _BLOCKS,
    "attention_fwd/": _FORWARD,
    **dict.fromkeys(("attention_bwd", "indexer_loss"), _BACKWARD),
    "merge": ("ops/merge", *_FORWARD),
    "_queries": ("ops/prepare_queries", *_TOKENS),
}
SHARED = ("ops", "compat", "runtime/test_compile")


def git(*arguments):
    """Nothing without git, outside a checkout, or for a commit that a shallow one lacks."""
    if not shutil.which("git"):
        return []
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout.splitlines()


def _changed_files():
    """Since KEYSIEVE_TEST_BASE; by default since the branch left its upstream, or else since the commit before."""
    head = git("rev-parse", "HEAD")
    fork = [one for one in git("merge-base", "HEAD", "@{upstream}") if [one] != head]
    base = os.environ.get("KEYSIEVE_TEST_BASE") or (fork[0] if fork else "HEAD~")
    return git("diff", "--name-only", base, "--") + git("ls-files", "--others", "--exclude-standard")


def owned_by(files):
    """The starts of the ids of the tests that belong to these files."""
    own = [name.removeprefix(KERNELS) for name in files if name.startswith(KERNELS)]
    found = [[one for part, tests in OWNERS.items() if part in name for one in tests] or SHARED for name in own]
    return tuple(sorted({f"tests/{one}" for tests in found for one in tests}))


ROTATION = int(os.environ.get("KEYSIEVE_TEST_ROTATION") or zlib.crc32("".join(git("rev-parse", "HEAD")).encode()))
CHANGED = owned_by(_changed_files())


def sample(cases, one_in=ONE_IN, rotation=ROTATION):
    """One in so many, and at least one. Successive rotations take successive runs of them."""
    count = math.ceil(len(cases) / one_in)
    return [cases[(rotation * count + index) % len(cases)] for index in range(count)]


def beyond_sample(items):
    """Of each emulated or slow test's cases on one backend, those that this rotation leaves out."""
    groups = collections.defaultdict(list)
    for item in items:
        emulated = item.get_closest_marker("emulated")
        if emulated or (item.get_closest_marker("slow") and not item.get_closest_marker("gpu")):
            groups[item.path, item.originalname, emulated and emulated.args].append(item)
    for cases in groups.values():
        taken = sample(sorted(cases, key=lambda item: zlib.crc32(item.name.encode())))
        yield from (case for case in cases if case not in taken)
