"""The engines that are installed, and where the plugins would enter them, for `keysieve info`."""

import importlib
import importlib.metadata

ENGINES = ("vllm", "sglang")


def _version(engine: str) -> str | None:
    try:
        return importlib.metadata.version(engine)
    except importlib.metadata.PackageNotFoundError:
        return None


def engine_sections() -> dict[str, dict[str, str]]:
    """An engine is not imported: that takes long, and some of its modules load only in a worker."""
    versions = {engine: _version(engine) for engine in ENGINES}
    sections = {"Engines": {engine: version or "not installed" for engine, version in versions.items()}}
    for engine in filter(versions.get, ENGINES):
        hooks = importlib.import_module(f"keysieve.integrations.engines.{engine}").HOOKS
        stages = sorted({hook.stage for hook in hooks})
        targets = {stage: "\n".join(hook.target for hook in hooks if hook.stage == stage) for stage in stages}
        sections[f"Hook points in {engine}"] = targets
    return sections
