"""The releases of transformers whose models the tests compare with ours. A later one is tried first (trial.py)."""

import re

OLDEST, NEWEST = (5, 17), (5, 27)
NEEDS = "keysieve's integration takes transformers {}.{} or later".format(*OLDEST)


def is_tested(version: str) -> bool:
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if release < OLDEST:
        raise RuntimeError(f"transformers is {version}; {NEEDS}")
    return release <= NEWEST
