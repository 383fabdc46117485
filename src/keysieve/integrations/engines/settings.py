"""The environment's variables that the plugins read."""

import math
import os
from typing import NamedTuple

STAGES = ("topk", "indexer", "attention", "queries")
PREFIX = "KEYSIEVE_"

_FLAGS = dict.fromkeys(("", "0", "off", "no", "false"), False) | dict.fromkeys(("1", "on", "yes", "true"), True)


class Settings(NamedTuple):
    """`named` holds the stages that were asked for by name, and not by `all`."""

    stages: frozenset[str]
    named: frozenset[str]
    strict: bool
    shadow: float

    @classmethod
    def read(cls, plugin: str) -> "Settings":
        """Given the value of KEYSIEVE_PLUGIN."""
        names = frozenset(name.strip() for name in plugin.split(",")) - {""}
        if unknown := ", ".join(sorted(names - {"all", *STAGES})):
            raise ValueError(f"KEYSIEVE_PLUGIN names {unknown}; it takes off, all, or some of {','.join(STAGES)}")
        strict, shadow = (os.environ.get(f"{PREFIX}{name}", "").strip().lower() for name in ("STRICT", "SHADOW"))
        if strict not in _FLAGS:
            raise ValueError(f"KEYSIEVE_STRICT is {strict!r}; it takes 0 or 1")
        try:
            share = float(shadow or 0)
        except ValueError:
            share = math.nan
        if not 0 <= share <= 1:
            raise ValueError(f"KEYSIEVE_SHADOW is {shadow!r}; it takes a share from 0 to 1, such as 0.01")
        return cls(frozenset(STAGES) if "all" in names else names, names - {"all"}, _FLAGS[strict], share)
