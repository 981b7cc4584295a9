"""Integer rounding of sizes."""


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def floor_power_of_2(size: int) -> int:
    return 1 << (size.bit_length() - 1)
