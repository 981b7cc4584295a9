"""Integer rounding of sizes, which may be symbolic."""

from tritongemm.core import symbolic


def ceil_div(count: int, step: int) -> int:
    return (count + (step - 1)) // step


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def floor_power_of_2(size: int) -> int:
    return 1 << (size.bit_length() - 1)


def _next_power_of_2(size: int) -> int:
    return size and 1 << (size - 1).bit_length()


def next_power_of_2(size: int) -> int:
    return symbolic.apply(_next_power_of_2, size)
