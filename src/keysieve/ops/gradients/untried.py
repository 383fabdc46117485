"""The switch for the kernels that no GPU has run."""

import os

VARIABLE = "KEYSIEVE_UNTRIED"


def are_wanted() -> bool:
    return os.environ.get(VARIABLE) == "1"
