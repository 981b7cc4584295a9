"""The tile that a kernel runs with."""

import dataclasses

from tritongemm.problem import floor_power_of_2

LOOP_NAMES = ("pointer", "tma", "wgmma", "mma_sync")


@dataclasses.dataclass(frozen=True)
class TileConfig:
    """A tile to force with `config=`.

    Args:
        block_m, block_n, block_k: elements per program and step, each a power of two.
        num_warps: the warps that multiply, a power of two.
        num_stages: steps of K that are in flight in shared memory.
        split_k: programs that share one tile's K. Their sums are added in a fixed order.
        loop: `"pointer"`, `"tma"`, `"wgmma"` or `"mma_sync"`. None takes the first loop that
            suits the operands and can run the tile.
        extra_m, extra_n: rows and columns beyond the block, each 0 or a smaller power of two.
            They let the `"wgmma"` loop's tiles fill whole waves of SMs.

    Example:
        >>> tg.matmul(a, b, config=tg.TileConfig(128, 128, 64, num_warps=8))
    """

    block_m: int
    block_n: int
    block_k: int
    _: dataclasses.KW_ONLY
    num_warps: int = 4
    num_stages: int = 3
    split_k: int = 1
    loop: str | None = None
    extra_m: int = 0
    extra_n: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name == "loop":
                continue
            if type(value) is not int:
                raise TypeError(f"{name} must be an int, got {value!r}")
            if value < (least := 0 if name.startswith("extra") else 1):
                raise ValueError(f"{name} must be at least {least}, got {value}")
            if name not in ("num_stages", "split_k") and value.bit_count() > 1:
                below = floor_power_of_2(value)
                raise ValueError(
                    f"{name} must be a power of two, got {value}; try {below} or {2 * below}"
                )
        if self.loop is not None and self.loop not in LOOP_NAMES:
            raise ValueError(f"loop must be None or one of {LOOP_NAMES}, got {self.loop!r}")

    @property
    def height(self) -> int:
        return self.block_m + self.extra_m

    @property
    def width(self) -> int:
        return self.block_n + self.extra_n

    def __str__(self) -> str:
        loop = f"{self.loop} " if self.loop else ""
        split = f" split {self.split_k}" if self.split_k > 1 else ""
        blocks = f"{self.height}x{self.width}x{self.block_k}"
        return f"{loop}{blocks} w{self.num_warps} s{self.num_stages}{split}"
