"""`Space`: what the selector must know about the kernels that it chooses between."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton
from triton.runtime import Autotuner

from tritongemm.core.tile_config import Route, TileConfig

Estimates = Mapping[TileConfig, float]  # the cost model's clocks for each legal tile


class Space(NamedTuple):
    """Each function takes a problem first, which is any hashable that has a `.gpu`."""

    key: Callable[[Any], str]  # its entry's name in the tune cache
    kernels: Callable[[Any], Mapping[str, Autotuner]]  # by `TileConfig.loop`
    routes: Callable[[Any], Sequence[Route]]  # the kernels and paths that are worth trying
    estimate: Callable[[Any, Route, Sequence[triton.Config]], Estimates]
    broken_rules: Callable[[Any, TileConfig], Iterable[str]]
    prepare: Callable[[Any, TileConfig], Callable[[Any], None]]  # gives a function of the arguments
    # Whether the cost model's first choice is so good that a first call times nothing.
    is_modelled: Callable[[Any], bool] = lambda _: False
    # The name of a wider entry that also serves the problem, if `key` has none.
    bucket_key: Callable[[Any], str | None] = lambda _: None
    # The tensor among the arguments that is both read and written, which timing must restore.
    updated: Callable[[Any, Any], torch.Tensor | None] = lambda *_: None
    # Problems that one program tends to meet together, and that should share compiled kernels.
    siblings: Callable[[Any], Sequence[Any]] = lambda _: ()
    # Whether two tiles are sure to give the same bits.
    have_same_bits: Callable[[Any, TileConfig, TileConfig], bool] = lambda _, x, y: x == y
    # Equal wherever a problem and a tile need the same compiled kernel.
    binary: Callable[[Any, TileConfig], Hashable] = lambda _, tile: tile
