"""Imports run one way, and the import paths that the docs show exist."""

import ast
import pkgutil
import re
from pathlib import Path

import pytest

import keysieve

ROOT = Path(keysieve.__file__).parent
LAYERS = [
    {"errors", "results"},
    {"runtime"},
    {"formats"},
    {"caches", "batch"},
    {"kernels"},
    {"ops"},
    {"reference"},
    {"__init__"},
    {"compat", "distributed", "testing"},
    {"cli", "integrations"},
    {"__main__"},
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}


def imports(path):
    """The parts of keysieve that a file imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, part, *_ in (f"{prefix}{alias.name}.".split(".") for alias in node.names):
                if package == "keysieve":
                    yield part if part in HEIGHT else "__init__"


def test_no_layer_imports_one_above_it():
    owners = {path: path.relative_to(ROOT).parts[0].removesuffix(".py") for path in ROOT.rglob("*.py")}
    assert [(path, part) for path, own in owners.items() for part in imports(path) if HEIGHT[part] > HEIGHT[own]] == []


def test_no_architecture_depends_on_another():
    """The kernels for every GPU name no architecture, and no device code includes anything outside `kernels`."""
    for path in [*(ROOT / "kernels").rglob("*.py"), *ROOT.rglob("*.cu*")]:
        folder, text = path.relative_to(ROOT / "kernels").parts[0], path.read_text("utf-8")
        assert set(re.findall(r"kernels[./](sm\d+)", text)) <= {folder}, path
        assert all(name.startswith("kernels/") for name in re.findall(r'#include "(.+)"', text)), path


def test_the_benchmarks_do_not_import_the_command():
    found = {part for path in (ROOT.parents[1] / "benchmarks").glob("*.py") for part in imports(path)}
    assert "testing" in found
    assert "cli" not in found


@pytest.mark.parametrize(
    "path",
    [
        "keysieve.reference:topk",
        "keysieve.distributed:select_tokens",
        *(f"keysieve.compat.{peer}:__all__" for peer in ("deep_gemm", "flash_mla", "flashinfer", "sglang", "vllm")),
        *(f"keysieve.integrations.engines.{engine}:HOOKS" for engine in ("sglang", "vllm")),
    ],
)
def test_a_released_import_path_works(path):
    assert pkgutil.resolve_name(path)
