"""Integer arithmetic for plans."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two_above(value: int) -> int:
    """The least power of two that is at least `value`."""
    return 1 << max(value - 1, 0).bit_length()


def power_of_two_below(value: int) -> int:
    """The greatest power of two that is at most `value`, or 1."""
    return 1 << max(value.bit_length() - 1, 0)


def dot_side(length: int) -> int:
    """What a side of a `tl.dot` is padded to."""
    return max(16, power_of_two_above(length))
