"""The subtiles that wait in spare registers, and leave during the next tile's main loop.

Mostly they hold results, and only their stores are left to do. A derivative moves five times the
bytes of a result, and all SMs reach their epilogues together, so memory would stall them all. There
the sums wait instead, in pairs of 16 bits, and the whole epilogue is spread over the next tile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritongemm.device.epilogue.apply import Output
from tritongemm.device.epilogue.gating import interleaved, split_pairs
from tritongemm.device.epilogue.layouts import exchange
from tritongemm.device.ptx.scalar import pin, round_to_pair, unpair
from tritongemm.device.scheduler import Tile, resized
from tritongemm.kernels.gemm.sm90_wgmma.epilogue_store import (
    Destination,
    results_of,
    store_results,
    transposed_back,
    write_subtile,
)
from tritongemm.kernels.gemm.sm90_wgmma.pipeline import Pipeline


@gluon.jit
def _in_pairs(acc: gl.tensor, out: Output) -> gl.tensor:
    return round_to_pair(*split_pairs(acc, "interleaved"), out.epilogue.traits.out_dtype)


@gluon.jit
def nothing_deferred(acc: gl.tensor, out: Output, TRAITS: gl.constexpr) -> gl.tensor:
    """A tensor of the type, shape and layout that `defer` gives."""
    values = transposed_back(acc, TRAITS)
    if TRAITS.store.defers_epilogue:
        return _in_pairs(values, out)
    elif out.epilogue.traits.gated is None:
        return values.to(out.epilogue.traits.out_dtype)
    else:
        return split_pairs(values, out.epilogue.traits.gated)[0].to(out.epilogue.traits.out_dtype)


@gluon.jit
def defer(
    acc: gl.tensor, out: Output, part: Tile, index: gl.constexpr, TRAITS: gl.constexpr
) -> gl.tensor:
    if TRAITS.store.defers_epilogue:
        return _in_pairs(acc, out)
    else:
        return results_of(acc, out, part, index, TRAITS)


@gluon.jit
def write_deferred(
    deferred: gl.tuple, pipeline: Pipeline, to: Destination, part: Tile, width: gl.tensor,
    written: gl.tensor, index: gl.tensor, CONSUMER: gl.constexpr, TRAITS: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Writes subtile `index`, if that is deferred and `width` reaches it."""
    if not TRAITS.store.defers_epilogue:
        for i in gl.static_range(len(deferred)):
            reach = gl.where(index == i, width, 0)
            written = store_results(
                deferred[i], pipeline, to, part, reach, written, i, CONSUMER, TRAITS
            )
    elif (index < len(deferred)) & (width > index * TRAITS.store.subtile):
        # One copy of this long code serves every subtile, and none of it can be hoisted.
        held = deferred[0]
        for i in gl.static_range(1, len(deferred)):
            held = gl.where(index == i, deferred[i], held)
        # This is `in_whole_sectors`, which in pairs takes half of the shuffles.
        pairs = exchange(held, [0, 1], [0, 4])
        sums = interleaved(*unpair(pairs, to.out.epilogue.traits.out_dtype))
        part = resized(part, pin(part.row), part.column, part.m, part.n)
        written = write_subtile(sums, pipeline, to, part, width, written, index, CONSUMER, TRAITS)
    return written
