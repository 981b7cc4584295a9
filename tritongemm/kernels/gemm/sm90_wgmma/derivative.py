"""An activation's derivative in the Hopper kernel, where store warps run it beside the main loop.

That epilogue moves five times the bytes of a result, and the tensor cores cannot wait for it. So
the consumers leave a whole tile's sums in shared memory, in the result's type, and go on.

A load queues behind the pipeline's own, for some thousand clocks. So the warps load all of a
subtile's inputs at once, and then take it in pieces whose arithmetic fits their registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritongemm.device.epilogue.apply import Output
from tritongemm.device.epilogue.backward import differentiate, load_inputs
from tritongemm.device.epilogue.store import store_subtile
from tritongemm.device.ptx.barriers import arrive, wait_barrier
from tritongemm.device.ptx.scalar import pin
from tritongemm.device.scheduler import Tile, resized

_STEP = gl.constexpr(1)  # the derivative's place in the epilogue, between the two casts


@gluon.jit
def _piece(subtile: Tile, first: gl.constexpr) -> Tile:
    """`pin` has each use work out its own addresses, instead of keeping those of all pieces."""
    return resized(subtile, pin(subtile.row + first), subtile.column, subtile.m, subtile.n)


@gluon.jit
def run_derivative(
    sums: gl.shared_memory_descriptor, full: gl.tensor, empty: gl.tensor, phase: gl.tensor,
    out: Output, subtile: Tile, STORE: gl.constexpr,
) -> None:  # fmt: skip
    ROWS: gl.constexpr = STORE.epilogue_rows
    PIECES: gl.constexpr = sums.shape[0] // ROWS
    SHAPE: gl.constexpr = [ROWS, sums.shape[1]]
    like = gl.full(SHAPE, 0, out.epilogue.traits.dtype, STORE.epilogue_layout)
    loaded: gl.tuple = ()
    for i in gl.static_range(PIECES):
        loaded += (load_inputs(out.epilogue.inputs[_STEP], _piece(subtile, i * ROWS), like),)
    wait_barrier(full, phase)
    for i in gl.static_range(PIECES):
        grad = sums.slice(i * ROWS, ROWS).load(STORE.epilogue_layout).to(like.dtype)
        piece = _piece(subtile, i * ROWS)
        result = differentiate(
            grad, loaded[i], out.epilogue.inputs[_STEP], piece,
            out.epilogue.traits.steps[_STEP].option,
        )  # fmt: skip
        store_subtile(result.to(sums.dtype), out.target, out.epilogue, piece)
    arrive(empty)
