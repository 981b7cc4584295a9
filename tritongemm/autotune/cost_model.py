"""Estimates a GEMM's clocks with a given tile, for the autotuner's pruning hook.

It is rough. It only has to put the best tile among the few that get timed. Dense GEMMs on the
Hopper kernel have a closer one, in `wgmma_model.py`.
"""

import math

from tritongemm.autotune.rules import ResourceNeeds
from tritongemm.core.dtypes import OPERAND_TYPES
from tritongemm.core.hardware import INTERPRETER, WARP_THREADS, Gpu
from tritongemm.core.layout import CACHE_LINE_BYTES, Layout
from tritongemm.core.moduli import FORMATS
from tritongemm.core.problem import Problem
from tritongemm.core.rounding import ceil_div
from tritongemm.core.tile_config import WEIGHT_ONLY_KERNELS, TileConfig

# In clocks, or bytes a clock. Fitted to `tune --json` of some 550 GEMMs on an H100.
LAUNCH = 2500
_SUM_LAUNCH = 2000  # split-K's second kernel, which starts early
_TIMER = 1800  # how much longer a launch takes in these timings than in a CUDA graph
_TILE = 21
_FILL = 920  # filling an empty pipeline
_DESCRIPTORS = 1400  # fetching a TMA kernel's descriptors
_UNROLLED_START = 2000  # `mma_sync` has long float code, which starts from a cold cache
_K_TILE = 18
_POINTER_K_TILE = 140
_LOAD_LATENCY = 270
_SM_BYTES = 180
_L2_BYTES_PER_SM = 70
_REQUEST_BYTES = 33
_STRADDLE_BYTES = 100  # extra, where rows do not start on L2's cache lines
_NARROW_BYTES = 11  # extra, for each load of less than a vector, even if it is masked
_SINGLE_LATENCY = 1400
_NARROW_REGISTERS = 3  # for such a load's address, mask and value
_SPILLING_REGISTERS = 230  # of a thread, for those and its accumulator
_CLUSTER = 1000  # synchronising a cluster at its start and its end
_PING_PONG_K_TILE = 35
_STORE_BYTES = 49
_EXPOSED_STORE_BYTES = 32
_ZERO_FILL_BYTES = 48  # TMA is slower past a matrix's edge than within it
_SCORES = 12  # per clock. A search also scores the rows of a tile that lie past M
_FRAGMENT_BYTES = 74  # from shared memory to registers
_HIDING_WARPS = 2.0
_PARTIAL_TRIPS = 1.4
_IDLE_GAIN = 0.37  # of a last wave's idle time: the busy SMs get its power and bandwidth
_WARP_SHARE = 0.5  # of the rate of a group's MMA, where the GPU has one
_EMULATION = 40  # times slower than int8
_POINTER_WIDENING = 10  # values a clock, from nibbles or from each plane
_WARP_WIDENING = 28
_DEQUANTIZING = 44  # weights a clock, from nibbles or bytes
_PLANE_DEQUANTIZING = 0.3  # what each plane adds to that time
_DEQUANTIZING_WARPS = 2.2  # it takes this many to overlap dequantizing and MMAs
_DEQUANTIZING_K_TILE = 220
_COPY_BYTES = 90  # by cp.async
_REGISTER_OPERAND_ROWS = 31  # a wgmma that reads registers costs this many extra rows
_ROUNDED_OPERAND = 2.5  # times slower, since rounding to TF32 takes b through registers
_SCHEDULERS = 4
_GROUPED_SHARE = 0.75  # of the tensor cores' rate
_TALL_TILE = 1.1  # times slower in groups, since narrow MMAs read more shared memory
_ATOMIC_SHARE = 0.65  # of memory's bandwidth, once atomics miss L2
_SORT_LAUNCHES = 8
_LONG_ROW_BYTES = 1024  # with shorter rows, the sort costs what it saves
_SUSTAINED_INT8 = 0.7  # of the tensor cores' rate, at the power limit
_SUSTAINED_NATIVE = 0.9
_GUARD = 80_000  # an emulated matrix's launches
_MODULUS_OPERATIONS = 3  # for each residue, of an operand or of the result
_MODULUS_BYTES = 2
_INTERPRETED_K_TILE = 2000  # the interpreter pays for each k-tile, whatever its size


def _rate(problem: Problem, tile: TileConfig) -> float:
    """Multiply-adds per clock and SM."""
    rates = problem.gpu.rates
    if not problem.a.dtype.is_floating_point:
        by_path = {} if tile.loop == "pointer" else {"planes": rates.bit, "int4": rates.int4}
        rate = by_path.get(str(tile.path), rates.int8) or rates.int8 / _EMULATION
        return rate * (_WARP_SHARE if tile.loop == "mma_sync" and problem.gpu.group_mma else 1)
    by_precision = {"tf32": rates.tf32, "tf32x3": rates.tf32 / 3}
    rate = getattr(rates, OPERAND_TYPES[problem.a.dtype].rate) or rates.half  # if it lacks float8
    return by_precision.get(problem.precision, rate)


def _is_aligned(operand: Layout) -> bool:
    return operand.rows_aligned or operand.transposed.rows_aligned


def _run(operand: Layout) -> int:
    return max(operand.run, operand.transposed.run)


def loads_singly(problem: Problem) -> bool:
    """Whether an operand is loaded element by element. Triton does not pipeline such loads."""
    return any(
        _run(x) * x.dtype.itemsize < 4 and not _is_aligned(x) for x in (problem.a, problem.b)
    )


def _block_bytes(operand: Layout, bits: int, block_outer: int, block_k: int) -> float:
    """The cost of loading one k-tile. Short runs waste L2 requests, and unaligned ones far more."""
    size, outer = bits / 8, min(block_outer, operand.rows)
    if not _is_aligned(operand):
        return block_k * (outer * size + block_outer * _NARROW_BYTES / _run(operand))
    run = size * (outer if operand.row_stride == 1 else block_k)
    pitch = max(operand.row_stride, operand.column_stride) * operand.dtype.itemsize
    straddles = pitch > CACHE_LINE_BYTES and pitch % CACHE_LINE_BYTES
    wasted = (_REQUEST_BYTES + _STRADDLE_BYTES * bool(straddles)) / run
    return outer * block_k * size * (1 + wasted)


def _accumulator_registers(tile: TileConfig, needs: ResourceNeeds) -> int:
    return tile.height * tile.width * needs.accumulator_bytes // 4


def _spill_factor(read: Problem, tile: TileConfig, needs: ResourceNeeds) -> float:
    """How much slower a `pointer` tile is because its narrow loads leave too few registers."""
    sides = ((read.a, tile.height), (read.b, tile.width))
    loads = sum(side * tile.block_k / _run(x) for x, side in sides if not _is_aligned(x))
    if not loads:
        return 1
    registers = _NARROW_REGISTERS * loads + _accumulator_registers(tile, needs)
    return max(1, registers / (WARP_THREADS * tile.num_warps) / _SPILLING_REGISTERS) ** 2


def _soft_max(*limits: float) -> float:
    """A maximum that grows when limits are close together, since they then slow each other."""
    return sum(limit**2.5 for limit in limits) ** 0.4


def residents(gpu: Gpu, tile: TileConfig, needs: ResourceNeeds) -> int:
    """The occupancy: how many programs fit on one SM and hide each other's waits."""
    accumulator = _accumulator_registers(tile, needs)
    registers = accumulator + needs.other_registers * WARP_THREADS * tile.num_warps
    return max(1, min(gpu.shared_bytes // needs.shared_bytes, gpu.registers // registers))


def _widening_clocks(problem: Problem, tile: TileConfig, together: int) -> float:
    """The time to unpack one k-tile to int8 in registers."""
    sides = zip(
        (problem.a, problem.b), problem.bits_in_a_pass, (tile.height, tile.width), strict=True
    )
    packed = [(x.packing.order, bits, lines) for x, bits, lines in sides if x.packing]
    if tile.loop == "pointer":
        words = sum(lines * (bits if order == "planes" else 1) for order, bits, lines in packed)
        words += tile.width * problem.is_weight_only
        return words * tile.block_k / _POINTER_WIDENING
    if tile.path == "widen":  # each warp widens its own fragments
        values = len(packed) * math.sqrt(tile.height * tile.width * tile.num_warps) * tile.block_k
        return values / _WARP_WIDENING / min(_SCHEDULERS, tile.num_warps * together)
    return 0


def _dequantizing_clocks(
    problem: Problem, tile: TileConfig, needs: ResourceNeeds, together: int
) -> float:
    """One k-tile of a weight-only kernel. Each warp dequantizes and multiplies by turns."""
    values, planes = tile.width * tile.block_k, problem.b.packing.planes if problem.b.packing else 1
    dequantizing = values / _DEQUANTIZING * (1 + _PLANE_DEQUANTIZING * planes * (planes > 1))
    if not needs.residents:  # with no producer warp, the same warps issue the copies
        dequantizing += (values / 2 + 2 * tile.height * tile.block_k) / _COPY_BYTES
    mmas = values * (tile.height + _REGISTER_OPERAND_ROWS) / problem.gpu.rates.half
    if problem.gpu.group_mma and needs.instruction.startswith("mma.sync"):
        mmas = values * tile.height / problem.gpu.rates.half / _WARP_SHARE
    by_turns = (dequantizing + mmas) * _DEQUANTIZING_WARPS / (tile.num_warps * together)
    return _soft_max(dequantizing, mmas, by_turns) + _DEQUANTIZING_K_TILE / together


def _multiply_clocks(
    problem: Problem, tile: TileConfig, needs: ResourceNeeds, together: int
) -> float:
    """The arithmetic of one k-tile."""
    peak = tile.height * tile.width * tile.block_k / _rate(problem, tile)
    if tile.loop in WEIGHT_ONLY_KERNELS:
        return _dequantizing_clocks(problem, tile, needs, together)
    if tile.loop == "wgmma":
        peak *= _TALL_TILE if problem.indices.offsets and tile.mma_m >= 256 else 1
        return peak + (_K_TILE if tile.teams == 1 else _PING_PONG_K_TILE)
    if needs.instruction.startswith(("fma", "mma.sync")) or problem.precision == "tf32x3":
        # Operands pass through registers, and it takes several warps to hide their loads.
        fragments = math.sqrt(tile.height * tile.width * tile.num_warps) * tile.block_k
        bits = max(*problem.bits_in_a_pass, 8 * (tile.loop == "pointer"))
        peak = _soft_max(peak, fragments * bits / 8 / _FRAGMENT_BYTES)
        peak *= 1 + (_HIDING_WARPS / (tile.num_warps * together)) ** 2
    elif tile.loop == "pointer" and problem.precision == "tf32":
        peak *= _ROUNDED_OPERAND
    peak += _widening_clocks(problem, tile, together)
    return peak + (_POINTER_K_TILE if tile.loop == "pointer" else _K_TILE) / together


def clocks(problem: Problem, read: Problem, tile: TileConfig, needs: ResourceNeeds) -> float:
    """The time of the whole GEMM. `read` is the problem after any copies of its operands."""
    gpu, persistent = problem.gpu, needs.residents > 0
    tiles = problem.count_tiles(tile.height, tile.width, tile.cluster, tile.cluster_n)
    tiles *= tile.split_k
    idle = -tiles % gpu.sm_count / gpu.sm_count
    waves = ceil_div(tiles, gpu.sm_count) - _IDLE_GAIN * idle * (tiles > gpu.sm_count)
    together = min(math.ceil(waves), needs.residents or residents(gpu, tile, needs))

    a_bits, b_bits = read.bits_in_a_pass
    loaded = _block_bytes(read.a, a_bits, tile.height, tile.block_k)
    loaded += _block_bytes(read.b, b_bits, tile.width, tile.block_k) / tile.cluster
    past_m, past_n = max(0, tile.height - problem.m), max(0, tile.width - problem.n)
    zero_fill = (past_m + past_n) * tile.block_k * a_bits / 8 / _ZERO_FILL_BYTES
    sm_bytes = min(_SM_BYTES, _L2_BYTES_PER_SM * gpu.sm_count / min(tiles, gpu.sm_count))
    latency = _SINGLE_LATENCY if loads_singly(read) else _LOAD_LATENCY / (tile.num_stages - 1)
    per_k_tile = _soft_max(
        _multiply_clocks(read, tile, needs, together),
        loaded / sm_bytes + zero_fill * (persistent and tile.loop != "wgmma"),
        latency / together,
    )
    if tile.loop == "pointer":
        per_k_tile *= _spill_factor(read, tile, needs)
    per_k_tile += _INTERPRETED_K_TILE * (gpu == INTERPRETER)
    out_size = problem.accumulator.itemsize if tile.split_k > 1 else problem.out.bits / 8
    stored = min(tile.height, problem.m) * min(tile.width, problem.n) * out_size
    stored /= problem.best_of or 1
    between_tiles = _TILE + stored / _STORE_BYTES
    if problem.is_search:
        between_tiles += past_m * tile.width / _SCORES
    if not persistent:  # the pipeline starts empty, and nothing overlaps the stores
        between_tiles += (_FILL + stored / _EXPOSED_STORE_BYTES) / together
    k_tiles = read.count_k_tiles(tile.block_k * tile.split_k) * math.prod(read.planes)
    on_chip = waves * (k_tiles * per_k_tile + between_tiles)
    if tile.teams > 1:  # ping-pong hides every epilogue but the last
        on_chip = waves * max(k_tiles * per_k_tile, between_tiles) + between_tiles
    on_chip += _UNROLLED_START * (tile.loop == "mma_sync" and problem.a.dtype.is_floating_point)
    on_chip += _DESCRIPTORS * persistent + _CLUSTER * (tile.cluster > 1)

    moved = sum(x.count_bytes(problem.batch) for x in (read.a, read.b, problem.out))
    total = LAUNCH + _soft_max(on_chip, moved / gpu.memory_bytes_per_clock)
    if needs.sums_in_cluster:
        total += _CLUSTER
    elif tile.split_k > 1:
        total += _SUM_LAUNCH + _PARTIAL_TRIPS * tiles * stored / gpu.memory_bytes_per_clock
    a_sums, _ = read.sums
    if read.conv and a_sums:
        total += LAUNCH  # for the sums of the im2col patches
    return total + _copy_clocks(problem, read)


def beside_kernel(problem: Problem, read: Problem) -> float:
    """What to add to an estimate of `wgmma_model.py`, to compare it with one of these."""
    return _TIMER + _copy_clocks(problem, read)


def _copy_clocks(problem: Problem, read: Problem) -> float:
    """The time to copy any operands that the kernel cannot read as they lie."""
    total, targets = 0.0, read.inputs
    for name, source in problem.inputs.items():
        if (target := targets.get(name, source)) != source:
            copied = source.count_bytes(problem.batch) + target.count_bytes(problem.batch)
            total += LAUNCH + copied / problem.gpu.memory_bytes_per_clock
    return total


def materializing_pays(problem: Problem, product_size: int) -> bool:
    """Whether storing the product and summing its rows beats atomics whose sums outgrow L2."""
    gpu, sum_size = problem.gpu, problem.accumulator.itemsize
    targets, columns = problem.indices.out_rows, problem.indices.out_columns
    if not targets or columns or problem.n * sum_size < _LONG_ROW_BYTES or problem.needs_int64:
        return False
    elements, sums = problem.m * problem.n, targets.limit * problem.n * sum_size
    if not gpu.l2_bytes / 2 < sums < elements * sum_size:
        return False
    rate = _GROUPED_SHARE * gpu.sm_count * _rate(problem, TileConfig(128, 128, 64))
    # All of these times count in bytes.
    multiplying = elements * problem.k / rate * gpu.memory_bytes_per_clock
    operands = sum(x.count_bytes(problem.batch) for x in (problem.a, problem.b))
    missed = 2 * elements * sum_size * (1 - gpu.l2_bytes / 2 / sums)
    adding = max(multiplying, (operands + missed) / _ATOMIC_SHARE) + 2 * sums
    product, sort = elements * product_size, _SORT_LAUNCHES * LAUNCH * gpu.memory_bytes_per_clock
    return 1.1 * (max(multiplying, operands + product) + product + sort) < adding


def most_moduli(problem: Problem) -> int:
    """The most moduli with which emulating this GEMM still beats the native kernel."""
    gpu, m, n, k, dtype = problem.gpu, problem.m, problem.n, problem.k, problem.a.dtype
    if problem.needs_int64:
        return 0
    native = gpu.sm_count * getattr(gpu.rates, OPERAND_TYPES[dtype].rate)
    float64, int8 = (
        gpu.sm_count * gpu.rates.float64,
        gpu.sm_count * gpu.rates.int8 * _SUSTAINED_INT8,
    )
    form, bandwidth = FORMATS[dtype], gpu.memory_bytes_per_clock
    share = 0.5 if problem.triangle else 1
    values, results = share * (m + n) * k, share * m * n
    each = results * k / int8 + values * max(
        _MODULUS_BYTES / bandwidth, _MODULUS_OPERATIONS / native
    )
    each += results * max(_MODULUS_BYTES / bandwidth, _MODULUS_OPERATIONS / float64)
    guard = _GUARD + m * n * (form.sample(k) / int8 + 8 / bandwidth)
    spare = results * k / native / _SUSTAINED_NATIVE - guard
    spare -= (3 * values + results) * dtype.itemsize / bandwidth
    return min(form.most, int(spare / each)) if spare > 0 else 0
