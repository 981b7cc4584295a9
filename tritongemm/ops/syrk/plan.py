"""Plans `syrk` as a dense GEMM with a `Triangle`.

Its tensors have no b, which stands for `a.mT`. Only a complex product's imaginary part has one.
"""

from collections.abc import Callable
from typing import Any

import torch

from tritongemm.core.argument_checks import dense_tensor
from tritongemm.core.dtypes import COMPLEX_DTYPES, OPERAND_TYPES
from tritongemm.core.packing import PackedDtype
from tritongemm.core.problem import Problem
from tritongemm.core.triangle import Triangle
from tritongemm.formats.tensor import PackedTensor
from tritongemm.ops.common import tensor_info, unfused
from tritongemm.ops.common.plan import operand
from tritongemm.ops.common.tensor_info import TensorInfo
from tritongemm.ops.dense.complex_gemm import interleaved
from tritongemm.ops.dense.plan import DensePlan, Options, Tensors
from tritongemm.runtime import recording

Tensor = torch.Tensor


def check_operand(a: Any) -> None:
    if isinstance(a, PackedTensor):
        tensor_info.check_packed_rows("a", a)
    else:
        dense_tensor("a", a)
    if a.ndim < 2:
        raise ValueError(f"a has shape {list(a.shape)}; it must be [..., N, K]")
    is_packed = isinstance(a.dtype, PackedDtype) and not a.dtype.is_floating_point
    if not (is_packed or a.dtype in OPERAND_TYPES or a.dtype in COMPLEX_DTYPES):
        names = ", ".join(map(str, (*OPERAND_TYPES, *COMPLEX_DTYPES)))
        raise TypeError(f"a is {a.dtype}; it must be packed integers, or one of {names}")


def describe(tensors: Tensors, fake: bool = False) -> dict[str, TensorInfo]:
    check_operand(tensors.a)
    given = {name: x for name, x in tensors._asdict().items() if x is not None}
    infos = tensor_info.describe_all(given, fake)
    return {"a": infos["a"], "b": infos["a"].mT} | infos


def in_triangle(matrices: Tensor, fill: str | None, rest: Tensor | None = None) -> Tensor:
    """The part that `fill` names, and elsewhere `rest` or zeros."""
    if fill == "both":
        return matrices
    places = torch.arange(matrices.shape[-1], device=matrices.device)
    is_filled = places[:, None] >= places if fill == "lower" else places[:, None] <= places
    return matrices.where(is_filled, 0 if rest is None else rest)


def _start_from(out: Tensor, c: Tensor | None) -> None:
    """Writes what the triangle that is not filled must hold."""
    if c is None:
        out.zero_()
    elif c.data_ptr() != out.data_ptr():
        out.copy_(unfused.cast(c.detach(), out.dtype))


def _has_parts(x: Tensor | None) -> bool:
    """Whether `.real` and `.imag` are views that a kernel can take."""
    return x is None or (x.is_complex() and not (x.is_conj() or x.is_neg()))


class SyrkPlan(DensePlan):
    def _describe(self, tensors: Tensors, options: Options) -> dict[str, TensorInfo]:
        self._fill, self._is_skew = str(options.fill), tensors.b is not None
        return describe(tensors)

    def _adapted(self, problem: Problem) -> Problem:
        triangle, out, c = Triangle(self._fill, self._is_skew), problem.out, problem.epilogue.c
        if out.row_stride != 1 or self._is_skew:
            return problem._replace(triangle=triangle)
        # Rows are the faster to store, and the product is its own transpose.
        epilogue = problem.epilogue._replace(c=c and c.transposed)
        return problem._replace(out=out.transposed, epilogue=epilogue, triangle=triangle.transposed)

    def launch(self, tensors: Tensors, alpha: Any, beta: Any) -> Any:
        a, b, out = tensors.a, tensors.b, tensors.out
        if self._fill != "both":
            if out is None:
                out = recording.allocate(operand(a).data, self.stored_shape, self.stored_dtype)
            recording.in_torch(_start_from, out, tensors.c)
        return super().launch(tensors._replace(b=a if b is None else b, out=out), alpha, beta)

    def stage(self, tensors: Tensors, options: Options) -> tuple[Tensors, Options]:
        if not self.is_complex:
            return super().stage(tensors, options)
        real = Options(precision=options.precision, config=options.config, fill=options.fill)
        return Tensors(interleaved(tensors.a), None), real

    def run_staged(self, run: Callable[[Any, Any], Any], tensors: Tensors, options: Options) -> Any:
        a, c, out = tensors.a, tensors.c, tensors.out
        if out is None and not self.packing:
            out = torch.empty((*a.shape[:-1], a.shape[-2]), dtype=self.dtype, device=self.device)
        if not self.is_complex:
            return self._convert(run(*self.stage(tensors, options)), out)
        alpha, beta = complex(options.alpha), complex(options.beta if self.has_c else 0)
        if not (alpha.imag or beta.imag) and _has_parts(out) and _has_parts(c):
            return self._hermitian(run, a, c, out, options, alpha.real, beta.real)
        wide = unfused.widened(*(x.dtype for x in (a, c, out) if x is not None))
        product = self._hermitian(run, a, None, a.new_empty(out.shape, dtype=wide), options, 1, 1)
        values = unfused.epilogue(product, (False, False), c, alpha=alpha, beta=beta)
        return out.copy_(in_triangle(values, options.fill, c))

    def _hermitian(
        self, run: Callable[[Any, Any], Any], a: Tensor, c: Tensor | None, out: Tensor,
        options: Options, alpha: float, beta: float,
    ) -> Tensor:  # fmt: skip
        """With rows as [re, im, re, im, ...], the real part is `a @ a.T`.

        The imaginary part is `(-i * a) @ a.T`, which is skew-symmetric.
        """
        real, options = self.stage(Tensors(a, None), options)
        options = options._replace(alpha=alpha, beta=1 if c is None else beta)
        run(real._replace(c=None if c is None else c.real, out=out.real), options)
        turned = interleaved(torch.complex(a.imag, -a.real))
        run(Tensors(turned, real.a.mT, c=None if c is None else c.imag, out=out.imag), options)
        return out
