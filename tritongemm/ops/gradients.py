"""Gradients of `gemm`. The products run on its own kernels, the epilogue's derivative in torch."""

from collections.abc import Callable
from typing import Any

import torch

from tritongemm import reference
from tritongemm.formats.tensor import PackedTensor
from tritongemm.ops.call import INPUTS

Operation = Callable[..., torch.Tensor]


class DifferentiableGemm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        gemm: Operation,
        matmul: Operation,
        options: dict[str, Any],
        *inputs: Any,
    ) -> torch.Tensor:
        ctx.matmul, ctx.options = matmul, options
        given = dict(zip(INPUTS, inputs, strict=True))
        ctx.packed = {name: x for name, x in given.items() if isinstance(x, PackedTensor)}
        ctx.save_for_backward(*(None if name in ctx.packed else x for name, x in given.items()))
        return gemm(**given)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs = dict(zip(INPUTS, ctx.saved_tensors, strict=True))
        inputs |= {name: packed.unpack() for name, packed in ctx.packed.items()}
        wanted = [
            name for name, needed in zip(INPUTS, ctx.needs_input_grad[3:], strict=True) if needed
        ]
        a, b = inputs.pop("a"), inputs.pop("b")
        left, right = reference.as_matrices(a, b)
        batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        shape = (*batch, left.shape[-2], right.shape[-1])

        grads: dict[str, torch.Tensor] = {}
        if ctx.options["activation"] or any(term is not None for term in inputs.values()):

            def epilogue(product: torch.Tensor, terms: dict[str, torch.Tensor]) -> torch.Tensor:
                vectors = (a.ndim == 1, b.ndim == 1)
                return reference.epilogue(product, vectors, **ctx.options, **{**inputs, **terms})

            wide = torch.promote_types(a.dtype, torch.float32)
            terms = {name: inputs[name] for name in wanted if name in inputs}
            product = ctx.matmul(left, right, out_dtype=wide)
            grad, grads = torch.func.vjp(epilogue, product, terms)[1](grad.to(wide))
        elif ctx.options["alpha"] != 1:
            grad = grad * ctx.options["alpha"]

        grad = grad.to(a.dtype).reshape(shape)
        if "a" in wanted:
            grads["a"] = ctx.matmul(grad, right.mT).sum_to_size(left.shape).reshape(a.shape)
        if "b" in wanted:
            if right.ndim == 2:  # one long K, rather than a gradient per matrix to sum
                left, grad = left.flatten(0, -2), grad.flatten(0, -2)
            grads["b"] = ctx.matmul(left.mT, grad).sum_to_size(right.shape).reshape(b.shape)
        return None, None, None, *map(grads.get, INPUTS)
