"""The programs of the `programs` suite, each written once for us and once for torch."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from tritongemm.bench import decoder
from tritongemm.nn import Linear, QuantLinear, warm_up
from tritongemm.ops.dense.api import gemm, matmul
from tritongemm.ops.gather_scatter.api import gather_scatter_gemm

Tensor = torch.Tensor
Run = Callable[[], Tensor]

_CALLS = 200
_NEW_COUNTS = 500
_PROMPTS = 30
_PROMPT, _GENERATED = 512, 32


class Program(NamedTuple):
    """Each side runs the whole program, and gives a result to compare."""

    ours: Run
    theirs: Run
    steps: int = 1  # calls, tokens or prompts. Times are given for one
    tolerance: float = 2**-7  # of the norm of the results' difference, relative to torch's
    prepare: Callable[[], None] = lambda: None  # what a warm process has done already
    most_rounds: int = 1000  # for which it has new sizes
    checked: tuple[Run, Run] | None = None  # give the results, if the two sides do not


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _repeated(ours: Run, theirs: Run, tolerance: float = 2**-7, records: bool = False) -> Program:
    def repeat(call: Run) -> Tensor:
        with torch.set_grad_enabled(records):
            for _ in range(_CALLS):
                result = call()
        return result

    return Program(lambda: repeat(ours), lambda: repeat(theirs), _CALLS, tolerance)


def _torch_layer(side: int, bias: bool = True) -> torch.nn.Linear:
    return torch.nn.Linear(side, side, bias, "cuda", torch.bfloat16)


def product(side: int) -> Program:
    a, b = _random(side, side), _random(side, side)
    return _repeated(lambda: matmul(a, b), lambda: torch.matmul(a, b))


def one_product(side: int) -> Program:
    a, b = _random(side, side), _random(side, side)
    return Program(lambda: matmul(a, b.T), lambda: torch.matmul(a, b.T))


def product_with_bias(side: int) -> Program:
    a, b, bias = _random(side, side), _random(side, side), _random(side)
    return _repeated(lambda: gemm(a, b, bias=bias), lambda: torch.addmm(bias, a, b))


def layer(rows: int, side: int, **quantizing: Any) -> Program:
    x, theirs = _random(rows, side), _torch_layer(side)
    ours: torch.nn.Module = Linear.from_linear(theirs)
    if quantizing:
        ours = quantized = QuantLinear.from_linear(theirs, **quantizing)
        theirs.weight.data.copy_(quantized.dequantize())
    rounds_inputs = "activation_dtype" in quantizing
    return _repeated(lambda: ours(x), lambda: theirs(x), 2**-6 if rounds_inputs else 2**-7)


def layer_with_backward(rows: int, side: int) -> Program:
    x, grad, theirs = _random(rows, side).requires_grad_(), _random(rows, side), _torch_layer(side)

    def step(module: torch.nn.Linear) -> Tensor:
        x.grad = module.weight.grad = module.bias.grad = None
        module(x).backward(grad)
        return module.weight.grad  # type: ignore[return-value]

    ours = Linear.from_linear(theirs)
    return _repeated(lambda: step(ours), lambda: step(theirs), records=True)


def compiled_products(side: int) -> Program:
    a, b, c = (_random(side, side) for _ in range(3))
    torch.compiler.reset()
    ours = torch.compile(lambda a, b, c: matmul(matmul(a, b), c), fullgraph=True)
    theirs = torch.compile(lambda a, b, c: a @ b @ c, fullgraph=True)
    return _repeated(lambda: ours(a, b, c), lambda: theirs(a, b, c))


def experts(rows: int, side: int, count: int) -> Program:
    x, weights = _random(rows, side), _random(count, side, side)
    tokens = torch.randperm(rows, device="cuda")
    offsets = torch.linspace(0, rows, count + 1, device="cuda")[1:].int()
    return _repeated(
        lambda: gather_scatter_gemm(
            x, weights, a_rows=tokens, offsets=offsets, check_indices=False
        ),
        lambda: F.grouped_mm(x[tokens], weights, offs=offsets),
    )


def _new_counts(each_time: int) -> Iterator[list[int]]:
    """Token counts, of which none comes twice. Every call of this gives the same ones."""
    counts = random.Random(0).sample(range(1, decoder.CONTEXT + 1), decoder.CONTEXT)
    return (counts[at : at + each_time] for at in itertools.count(0, each_time))


def _at_new_counts(
    ours: torch.nn.Module, theirs: torch.nn.Module, x: Tensor, each_time: int, waits: bool
) -> Program:
    def run(module: torch.nn.Module, counts: Iterator[list[int]]) -> Tensor:
        with torch.no_grad():
            for count in next(counts):
                result = module(x[:, :count])
                if waits:  # as a server does for each prompt's first token
                    torch.cuda.synchronize()
        return result

    return Program(
        functools.partial(run, ours, _new_counts(each_time)),
        functools.partial(run, theirs, _new_counts(each_time)),
        each_time,
        prepare=lambda: warm_up(ours, decoder.CONTEXT),
        most_rounds=decoder.CONTEXT // each_time - 1,
    )


def new_token_counts(side: int) -> Program:
    theirs, x = _torch_layer(side, bias=False), _random(1, decoder.CONTEXT, side)
    return _at_new_counts(Linear.from_linear(theirs), theirs, x, _NEW_COUNTS, waits=False)


def prefill() -> Program:
    x = _random(1, decoder.CONTEXT, decoder.HIDDEN)
    return _at_new_counts(*decoder.decoders(), x, _PROMPTS, waits=True)._replace(tolerance=2**-6)


def _in_a_graph(run: Run) -> Run:
    @functools.cache
    def captured() -> tuple[torch.cuda.CUDAGraph, Tensor]:
        run()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            return graph, run()

    def replay() -> Tensor:
        graph, result = captured()
        graph.replay()
        return result

    return replay


def decoding(int4: bool = False, graphed: bool = False) -> Program:
    tokens = _random(_GENERATED, 1, 1, decoder.HIDDEN).unbind()

    def generate(model: decoder.Decoder) -> Tensor:
        with torch.no_grad():
            for start, token in enumerate(tokens, _PROMPT):
                result = model(token, start)
        return result

    ours, theirs = (functools.partial(generate, model) for model in decoder.decoders(int4))
    if graphed:
        return Program(_in_a_graph(ours), _in_a_graph(theirs), _GENERATED, 2**-6)
    return Program(ours, theirs, _GENERATED, 2**-6)


def training_step() -> Program:
    x = _random(1, decoder.CONTEXT, decoder.HIDDEN)

    def step(model: decoder.Decoder) -> Tensor:
        model.zero_grad()
        model(x).square().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.sub_(parameter.grad, alpha=1e-3)  # type: ignore[arg-type]
        return model.get_parameter("layers.0.up.weight").grad  # type: ignore[return-value]

    ours, theirs = decoder.decoders()
    return Program(lambda: step(ours), lambda: step(theirs), tolerance=2**-5)


def frozen_step() -> Program:
    """The base model's share of a QLoRA step: forward, and the gradient of its input."""
    x = _random(1, decoder.CONTEXT, decoder.HIDDEN).requires_grad_()

    def step(model: decoder.Decoder) -> Tensor:
        return torch.autograd.grad(model(x).square().mean(), x)[0]

    ours, theirs = (model.requires_grad_(False) for model in decoder.decoders(int4=True))
    return Program(lambda: step(ours), lambda: step(theirs), tolerance=2**-5)


def warming_up(tokens: int) -> Program:
    """torch has nothing to compile, so its side is only the prompt that both end with."""
    (ours, theirs), x = decoder.decoders(), _random(1, 1000, decoder.HIDDEN)

    def run() -> Tensor:
        warm_up(ours, tokens)
        return ours(x)

    return Program(torch.no_grad()(run), torch.no_grad()(lambda: theirs(x)), tolerance=2**-6)


def cholesky(side: int, block: int) -> Program:
    matrix = torch.rand(side, side, dtype=torch.float64, device="cuda")
    matrix = matrix + matrix.T + 2 * side * torch.eye(side, dtype=torch.float64, device="cuda")

    def factor(update: Callable[[Tensor, Tensor], object]) -> Tensor:
        work = matrix.clone()
        for start in range(0, side, block):
            head, rest = slice(start, start + block), slice(start + block, None)
            corner, panel = work[head, head], work[rest, head]
            corner.copy_(torch.linalg.cholesky(corner))
            panel.copy_(torch.linalg.solve_triangular(corner.T, panel, upper=True, left=False))
            update(work[rest, rest], panel)
        return work.tril()

    return Program(
        lambda: factor(lambda rest, panel: gemm(panel, panel.T, rest, alpha=-1, out=rest)),
        lambda: factor(lambda rest, panel: rest.addmm_(panel, panel.T, alpha=-1)),
        tolerance=2**-48,
    )
