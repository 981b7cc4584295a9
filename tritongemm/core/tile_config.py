"""`TileConfig`, which names a kernel and its tile, and the text form that caches store."""

import dataclasses
import re
from typing import Any, NamedTuple

from tritongemm.core.rounding import floor_power_of_2

WEIGHT_ONLY_KERNELS = ("weights_tma", "weights")
KERNEL_NAMES = ("pointer", "tma", "wgmma", "mma_sync", *WEIGHT_ONLY_KERNELS)
PATH_NAMES = ("planes", "int4", "widen", "int8", "float")
_TEXT = re.compile(
    r"(?:(?P<loop>[a-z_]+) )?(\d+)x(\d+)x(\d+)"
    r"(?: w(?P<num_warps>\d+))?(?: s(?P<num_stages>\d+))?(?: split (?P<split_k>\d+))?"
    r"(?: teams (?P<teams>\d+))?(?: cluster (?P<cluster>\d+)(?:x(?P<cluster_n>\d+))?)?"
    r"(?P<swap> swap)?(?: via (?P<path>\w+))?"
)


class Route(NamedTuple):
    """A kernel, and for packed operands the way in which it multiplies them."""

    loop: str
    path: str | None = None


@dataclasses.dataclass(frozen=True)
class TileConfig:
    """A tile to force with `config=`, which holds it to the rules in docs/tiles.md.

    Args:
        block_m, block_n, block_k: the tile's size in elements. They are powers of two, but the
            `"wgmma"` kernel takes one side in steps of 64 and the other in steps of 8.
        num_warps: the warps that multiply, a power of two.
        num_stages: k-tiles in the shared-memory pipeline.
        split_k: programs that share one tile's K. Their sums are added in a fixed order.
        loop: the kernel: `"pointer"`, `"tma"`, `"wgmma"`, `"mma_sync"`, `"weights"` or
            `"weights_tma"`. None takes the first that suits the operands and can run the tile.
        extra_m, extra_n: rows and columns that add to `block_m` and `block_n`.
        path: how packed operands are multiplied: `"planes"`, `"int4"`, `"widen"` (into int8, in
            registers) or `"int8"` (by a copy). Weights for float activations take `"widen"`, or
            `"float"` (by a copy). None takes the best that can run the tile.
        teams: 2 is the `"wgmma"` kernel's ping-pong schedule. Two consumer warpgroups take tiles
            in turn, so that one runs its main loop during the other's epilogue.
        cluster, cluster_n: the tiles down and across a cluster of the `"wgmma"` kernel. Those in
            a column share each load of `b` by multicast, and those in a row each load of `a`.
        swap: the `"wgmma"` kernel computes the transpose, so that M has the steps of 8, not N.

    Example:
        >>> a = torch.ones(2, 2, dtype=torch.float16, device="cuda")
        >>> tg.matmul(a, a, config=tg.TileConfig(128, 128, 64, num_warps=8)).tolist()
        [[2.0, 2.0], [2.0, 2.0]]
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
    path: str | None = None
    teams: int = 1
    cluster: int = 1
    cluster_n: int = 1
    swap: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in ("loop", "path", "swap"):
                continue
            if type(value) is not int:
                raise TypeError(f"{name} must be an int, got {value!r}")
            if value < (least := 0 if name.startswith("extra") else 1):
                raise ValueError(f"{name} must be at least {least}, got {value}")
        if type(self.swap) is not bool:
            raise TypeError(f"swap must be True or False, got {self.swap!r}")
        if self.loop is not None and self.loop not in KERNEL_NAMES:
            raise ValueError(f"loop must be None or one of {KERNEL_NAMES}, got {self.loop!r}")
        if self.path is not None and self.path not in PATH_NAMES:
            raise ValueError(f"path must be None or one of {PATH_NAMES}, got {self.path!r}")

    @property
    def height(self) -> int:
        return self.block_m + self.extra_m

    @property
    def width(self) -> int:
        return self.block_n + self.extra_n

    @property
    def mma_m(self) -> int:
        """The side that lies along the MMA's M."""
        return self.width if self.swap else self.height

    @property
    def mma_n(self) -> int:
        return self.height if self.swap else self.width

    @property
    def cluster_size(self) -> int:
        return self.cluster * self.cluster_n

    def departures(self, route: Route) -> int:
        """Counts where the route differs from the kernel and the path that this tile names."""
        return (self.loop not in (None, route.loop)) + (self.path not in (None, route.path))

    def __str__(self) -> str:
        loop = f"{self.loop} " if self.loop else ""
        counts = {"split": self.split_k, "teams": self.teams}
        shares = "".join(f" {name} {count}" for name, count in counts.items() if count > 1)
        if self.cluster_size > 1:
            shares += f" cluster {self.cluster}" + f"x{self.cluster_n}" * (self.cluster_n > 1)
        shares += " swap" * self.swap
        path = f" via {self.path}" if self.path else ""
        blocks = f"{self.height}x{self.width}x{self.block_k}"
        return f"{loop}{blocks} w{self.num_warps} s{self.num_stages}{shares}{path}"


def _block_and_extra(side: int) -> tuple[int, int]:
    """Splits a side into two powers of two. Any other side stays whole."""
    block = floor_power_of_2(side) if side.bit_count() == 2 else side
    return block, side - block


def tile_of(height: int, width: int, block_k: int, **fields: Any) -> TileConfig:
    (block_m, extra_m), (block_n, extra_n) = map(_block_and_extra, (height, width))
    return TileConfig(block_m, block_n, block_k, extra_m=extra_m, extra_n=extra_n, **fields)


def parse_tile(text: str) -> TileConfig:
    """The inverse of `str`. All but the three sizes may be left out."""
    if not (found := _TEXT.fullmatch(" ".join(text.lower().split()))):
        raise ValueError(f"{text!r} is no tile like '128x128x64' or 'tma 64x64x64 w4 s3 split 2'")
    named = found.groupdict()
    loop, path, swap = named.pop("loop"), named.pop("path"), bool(named.pop("swap"))
    counts = {name: int(count) for name, count in named.items() if count}
    return tile_of(*map(int, found.group(2, 3, 4)), loop=loop, path=path, swap=swap, **counts)
