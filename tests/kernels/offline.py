"""Compiles what a call would launch on any GPU, with none present. Runs in a process of its own."""

import functools
import re
import subprocess
import tempfile
from typing import NamedTuple

import pytest
import torch
import triton

import tritongemm as tg
from tests.kernel_cache import forget_kernels
from tritongemm.autotune import cost_model
from tritongemm.autotune.shortlist import estimate_all, shortlist
from tritongemm.core import moduli
from tritongemm.core.hardware import GPUS
from tritongemm.formats import conversions, on_device, tensor
from tritongemm.kernels.dispatch.spaces import SELECTOR
from tritongemm.ops.common import plan as call
from tritongemm.ops.common import tensor_info
from tritongemm.ops.explain.lookup import problem_of
from tritongemm.runtime.binaries import binary_of, compile_in_parallel, dry_run


class Binary(NamedTuple):
    name: str
    shared_bytes: int
    tmem: int  # columns of tensor memory
    stack_bytes: int
    sass: str
    negated_extremes: list[str]
    descriptors: list[str]  # the names of the TMA descriptors among the parameters

    @property
    def serialises_mmas(self):
        """If ptxas cannot keep wgmmas asynchronous, it ends a group with each, and waits for it."""
        mmas = re.findall(r"\wGMMA[^;]*", self.sass)
        return bool(mmas) and all("gsb0" in each for each in mmas) and "gsb0, 0x1" not in self.sass


def _negated_extremes(ptx):
    """Integer minima and maxima of a negation, which ptxas may drop when it fuses two of them."""
    negated = set(re.findall(r"neg\.s32\s+(%r\d+)", ptx))
    extremes = re.findall(r"\b(?:min|max)\.s32[^;]*", ptx)
    return [each for each in extremes if negated & set(re.findall(r"%r\d+", each))]


def _inspect(kernel):
    assert not kernel.metadata.global_scratch_size  # a launch gives it none
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
        dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    stack = int(re.search(r"STACK:(\d+)", dump)[1])
    memory = kernel.metadata.shared, kernel.metadata.tmem_size or 0, stack
    ptx = kernel.asm["ptx"]
    descriptors = re.findall(r"\.b8 (\w+_param_\d+)\[128]", ptx)
    return Binary(kernel.name, *memory, dump, _negated_extremes(ptx), descriptors)


def _inspect_all(kernels):
    return [_inspect(binary_of(kernel)) for kernel in kernels]


def _blank(dtype, *shape):
    if isinstance(dtype, torch.dtype):
        return torch.empty(shape, dtype=dtype)
    content = conversions.Content.empty(torch.empty(()), shape, dtype)
    return tensor.from_content(*content, dtype, shape[-1])


def _empty(dtype, rows, columns, letter):
    return _blank(dtype, columns, rows).T if letter == "t" else _blank(dtype, rows, columns)


def use(capability):
    tensor_info.INTERPRETED = True  # admits CPU tensors, whose memory is never touched
    for module in (call, on_device):
        module.gpu_of = lambda device: GPUS[capability]
    on_device._prepared.cache_clear()
    SELECTOR.timer = None


def operands(case):
    a_type, b_type = case.dtypes
    a = _empty(a_type, case.m, case.k, case.layout[0])
    return a, _empty(b_type, case.k, case.n, case.layout[1])


def _product(capability, case, config=None, terms=(), **options):
    use(capability)
    a, b = operands(case)
    shapes = {"a_scale": [case.m], "b_scale": [case.n], "bias": [case.n], "c": [case.m, case.n]}
    options.update({name: torch.empty(shapes[name]) for name in terms})
    options = {"out_dtype": case.out_type and case.out_dtype, **options}
    return functools.partial(tg.gemm, a, b, config=config, precision=case.precision, **options)


def binaries(*arguments, **options):
    product = _product(*arguments, **options)
    with dry_run() as compiled:
        product()
    return _inspect_all(compiled)


def gather_scatter_binaries(capability, operation, arguments, holds=False, in_order=False):
    use(capability)
    torch.use_deterministic_algorithms(in_order)
    with pytest.MonkeyPatch.context() as patch, dry_run() as compiled:
        patch.setattr(cost_model, "materializing_pays", lambda *_: holds)
        operation(**arguments, check_indices=False)
    torch.use_deterministic_algorithms(False)
    return _inspect_all(compiled)


def moe_binaries(capability, dtype, tokens, experts, inner, gated):
    """Those of both passes."""
    use(capability)
    shapes = (tokens, 512), (experts, 2 * inner, 512), (experts, 512, inner), (tokens, 2)
    leaves = [torch.empty(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    with dry_run() as compiled:
        result = tg.moe(*leaves[:3], torch.empty(tokens, 2).long(), leaves[3], gated=gated)
        torch.autograd.grad(result, leaves, torch.empty_like(result))
    return _inspect_all({kernel.key: kernel for kernel in compiled}.values())


def call_binaries(capability, operation, *described, **options):
    """Each operand, and any residual, is a type and then its sizes."""
    use(capability)
    if "residual" in options:
        options["residual"] = _blank(*options["residual"])
    with dry_run() as compiled:
        operation(*(_blank(*operand) for operand in described), **options)
    return _inspect_all(compiled)


def weights_only_binaries(capability, m, a_type, b_type, group_size, config=None):
    use(capability)
    a, b = _empty(a_type, m, 4096, "n"), _empty(b_type, 4096, 4096, "t")
    scale = torch.empty(-(-4096 // (group_size or 4096)), 4096, dtype=a_type)
    terms = {"b_scale": scale, "b_zero": torch.empty_like(scale, dtype=torch.uint8)}
    with dry_run() as compiled:
        tg.gemm(a, b, **terms, group_size=group_size, config=config)
    return _inspect_all(compiled)


def emulated_binaries(capability, dtype, layout, k):
    use(capability)
    a, b = _empty(dtype, 2000, k, layout[0]), _empty(dtype, k, 2000, layout[1])
    with pytest.MonkeyPatch.context() as patch, dry_run() as compiled:
        patch.setattr(cost_model, "most_moduli", lambda _: moduli.FORMATS[dtype].most)
        tg.gemm(a, b, bias=torch.empty(2000), precision="emulated")
    return _inspect_all({kernel.key: kernel for kernel in compiled}.values())


def syrk_binaries(capability, dtype, n, config=None, has_c=False, **options):
    use(capability)
    c = torch.empty(n, n, dtype=dtype) if has_c else None
    with dry_run() as compiled:
        tg.syrk(_blank(dtype, n, 4096), c, config=config, **options)
    return _inspect_all(compiled)


def range_binaries(capability, metric, config=None):
    use(capability)
    queries, database = _blank(tg.uint1, 256, 1024), _blank(tg.uint1, 10**5, 1024)
    with pytest.MonkeyPatch.context() as patch, dry_run() as compiled:
        patch.setattr(torch.Tensor, "cumsum", lambda counts, _: counts.zero_())  # nothing ran
        tg.binary_range(queries, database, 0.5, metric=metric, config=config)
    return _inspect_all(compiled)


def scaled_binaries(capability, case, config):
    use(capability)
    options = {"precision": case.precision, **case.quantization("cpu")}
    with dry_run() as compiled:
        tg.gemm(*operands(case), config=config, **options)
    return _inspect_all(compiled)


def experts_binaries(capability, is_float8, tokens):
    use(capability)
    float8 = dict.fromkeys(("weight_dtype", "activation_dtype"), torch.float8_e4m3fn)
    float4 = {"weight_dtype": tg.float4, "scale_dtype": torch.float8_e8m0fnu}
    form = float8 | {"group_size": 128} if is_float8 else float4 | {"group_size": 32}
    layer = tg.nn.QuantExperts(16, 1024, 512, **form, dtype=torch.bfloat16)
    x, weights = torch.empty(tokens, 1024).bfloat16(), torch.empty(tokens, 2)
    with dry_run() as compiled:
        layer(x, weights.long(), weights)
    return _inspect_all(compiled)


def quantizing_binaries(capability, dtype, group_size, x):
    return call_binaries(capability, tg.quantize, x, dtype=dtype, group_size=group_size)


def packing_binaries(capability, dtype):
    """All that pack, to_bytes, from_bytes and unpack launch."""
    use(capability)
    with pytest.MonkeyPatch.context() as patch, dry_run() as compiled:
        patch.setattr(conversions, "_worker", lambda _: on_device)
        packed = tg.pack(torch.empty(70, 333, dtype=torch.int64), dtype)
        tg.PackedTensor.from_bytes(packed.to_bytes(), dtype, bit_order="big").unpack()
    return _inspect_all(compiled)


def kernels_for_rows(capability, case, most=512):
    """How many GEMM kernels M from 1 to `most` would compile, with no cache and no table."""
    timed = set()
    with dry_run() as kernels:
        for m in (*range(1, 513), *range(520, most + 1, 56)):
            a, b = case._replace(m=m).operands("meta")
            problem = problem_of(a, b, arch=f"sm_{capability}", **case.options)
            if SELECTOR.key(problem) not in timed:
                timed.add(SELECTOR.key(problem))
                tiles = shortlist(SELECTOR.space, problem, estimate_all(SELECTOR.space, problem))
            elif m % 64:
                continue
            for tile in tiles:
                _product(capability, case._replace(m=m), tile)()
    return len({each.key for each in kernels if each.kernel.__name__.endswith("_gemm")})


def binaries_after_a_failure(*arguments, **options):
    def fail(**_):
        raise OSError("disk full")

    with pytest.MonkeyPatch.context() as patch:
        forget_kernels(patch)
        with patch.context() as failing:
            failing.setattr(triton.knobs.compilation, "listener", fail)
            with pytest.raises(OSError, match="disk full"):
                compile_in_parallel([_product(*arguments, **options)])
        return binaries(*arguments, **options)
