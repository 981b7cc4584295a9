"""The tile that a kernel runs with."""

import dataclasses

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

    def __post_init__(self) -> None:
        for name in ("block_m", "block_n", "block_k", "num_warps", "num_stages", "split_k"):
            value = getattr(self, name)
            if type(value) is not int:
                raise TypeError(f"{name} must be an int, got {value!r}")
            if value < 1:
                raise ValueError(f"{name} must be at least 1, got {value}")
            if name not in ("num_stages", "split_k") and value.bit_count() != 1:
                below = 1 << (value.bit_length() - 1)
                raise ValueError(
                    f"{name} must be a power of two, got {value}; try {below} or {2 * below}"
                )
        if self.loop is not None and self.loop not in LOOP_NAMES:
            raise ValueError(f"loop must be None or one of {LOOP_NAMES}, got {self.loop!r}")

    def __str__(self) -> str:
        loop = f"{self.loop} " if self.loop else ""
        split = f" split {self.split_k}" if self.split_k > 1 else ""
        blocks = f"{self.block_m}x{self.block_n}x{self.block_k}"
        return f"{loop}{blocks} w{self.num_warps} s{self.num_stages}{split}"
