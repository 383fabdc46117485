"""The releases of transformers whose models ours were compared with. Another could compute something else."""

import re

OLDEST, NEWEST = (5, 17), (5, 27)
NEEDS = "keysieve's integration takes transformers {}.{} to {}.{}".format(*OLDEST, *NEWEST)


def check_version(version: str) -> None:
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST:
        raise RuntimeError(f"transformers is {version}; {NEEDS}")
