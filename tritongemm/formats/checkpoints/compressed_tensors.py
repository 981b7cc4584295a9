"""Reads compressed-tensors' integers, float8 and NVFP4."""

import re
from typing import Any, NamedTuple

import torch

from tritongemm.core.packing import PACKED_DTYPES
from tritongemm.core.problem import GROUP_MULTIPLE
from tritongemm.formats.checkpoints.fp8 import SQUARE_BLOCKS
from tritongemm.formats.checkpoints.layer import by_output, grouping, nvfp4, unpack_fields
from tritongemm.formats.checkpoints.reader import Config, Reader, Tensors, require, typed
from tritongemm.formats.quantized import QuantizedMatrix, as_values

_PACKED, _NVFP4 = "pack-quantized", "nvfp4-pack-quantized"
_FORMATS = (_PACKED, "int-quantized", "float-quantized", "naive-quantized", _NVFP4)
_BYTES = {"int": torch.int8, "float": torch.float8_e4m3fn}


class _Scheme(NamedTuple):
    format: str
    dtype: torch.dtype  # that holds one value
    bits: int
    is_symmetric: bool
    group_size: int | None
    in_blocks: bool
    activation_dtype: torch.dtype | None
    reorders_inputs: bool


def _require(name: str, value: Any, *allowed: Any) -> None:
    require("compressed-tensors", name, value, allowed)


def _activation_dtype(weights: Config, inputs: Config) -> torch.dtype:
    """Static scales and zero points give way to a symmetric scale for each row, at each call."""
    sides = weights["num_bits"], weights["type"], inputs["num_bits"], inputs["type"]
    _require("scheme", "W{} {}, A{} {}".format(*sides), "W8 int, A8 int", "W8 float, A8 float")
    _require("symmetric weights", weights.get("symmetric", True), True)
    by_block = ["block"] * (weights["type"] == "float")
    _require("a strategy for W8A8", weights["strategy"], "tensor", "channel", *by_block)
    return _BYTES[inputs["type"]]


def _scheme(group: Config, layout: str) -> _Scheme:
    _require("format", layout := group.get("format") or layout, *_FORMATS)
    _require("output_activations", group.get("output_activations"), None)
    weights, inputs = group["weights"], group.get("input_activations")
    kind, bits, strategy = weights["type"], weights["num_bits"], weights["strategy"]
    _require("type", kind, *["int"] if layout == _PACKED else _BYTES)
    _require("num_bits", bits, *[4] if layout == _NVFP4 else range(2, 9) if kind == "int" else [8])
    _require("strategy", strategy, "tensor", "channel", "group", "block", "tensor_group")
    size = weights["group_size"] if strategy.endswith("group") else None
    if strategy == "block":
        _require("block_structure", block := list(weights["block_structure"]), *SQUARE_BLOCKS)
        size = block[0]
    if layout == _NVFP4 or (size and size % GROUP_MULTIPLE):
        _require("group_size", size, 16 if layout == _NVFP4 else f"a multiple of {GROUP_MULTIPLE}")
    return _Scheme(
        layout, _BYTES[kind], bits, weights.get("symmetric", True), size, strategy == "block",
        _activation_dtype(weights, inputs) if inputs and layout != _NVFP4 else None,
        weights.get("actorder") in ("group", "dynamic", True),
    )  # fmt: skip


def _signed(words: torch.Tensor, bits: int, length: int) -> torch.Tensor:
    """Fields hold their values plus half their range."""
    return (unpack_fields(words, bits)[:, :length] - 2 ** (bits - 1)).view(torch.int8)


def _read(scheme: _Scheme, tensors: Tensors) -> QuantizedMatrix:
    if scheme.format == _NVFP4:
        return nvfp4(tensors, "weight_packed", 1 / tensors["weight_global_scale"].float())
    if scheme.format == _PACKED:
        words = typed(tensors, "weight_packed", torch.int32)
        values = _signed(words, scheme.bits, int(tensors["weight_shape"][1]))
    else:
        values = typed(tensors, "weight", scheme.dtype)
    (n, k), scale, zero, perm = values.shape, tensors["weight_scale"], None, None
    if not scheme.is_symmetric:
        zero = typed(tensors, "weight_zero_point", torch.int32, torch.int8)
        zero = _signed(zero.T, scheme.bits, n).T if zero.dtype == torch.int32 else zero
    size = scheme.group_size

    def laid_out(term: torch.Tensor) -> torch.Tensor:
        if size and scheme.in_blocks and not scheme.activation_dtype:
            term = term.repeat_interleave(size, 0)[:n]
        return term.T if size else by_output(term, n)

    scale, zero = laid_out(scale), None if zero is None else laid_out(zero)
    if scheme.reorders_inputs:
        size, perm = grouping(tensors["weight_g_idx"], k, len(scale))
        values = values if perm is None else values[:, perm]
    dtype = PACKED_DTYPES.get(f"int{scheme.bits}", scheme.dtype)
    return QuantizedMatrix(
        as_values(values, dtype), scale, zero, size, perm, None, scheme.activation_dtype
    )


def reader(config: Config) -> Reader:
    _require("transform_config", list(config.get("transform_config") or ()), [])
    _require("sparsity", (config.get("sparsity_config") or {}).get("format", "dense"), "dense")
    groups = [x for x in (config.get("config_groups") or {}).values() if x.get("weights")]
    _require("quantized weights", bool(groups), True)
    schemes = {name: _scheme(x, config["format"]) for x in groups for name in x["targets"]}
    patterns = sorted(target for target in schemes if target.startswith("re:"))

    def read(name: str, tensors: Tensors) -> QuantizedMatrix:
        # The most specific target wins: a name, then a pattern, then a class.
        matches = [name, *[x for x in patterns if re.match(x.removeprefix("re:"), name)], "Linear"]
        found = [schemes[x] for x in matches if x in schemes]
        if not found and len(groups) > 1:
            raise ValueError("none of config_groups has it among its targets")
        return _read((found or [*schemes.values()])[0], tensors)

    weights = "weight", "weight_shape", "weight_zero_point", "weight_g_idx", "weight_global_scale"
    static = "input_scale", "input_zero_point", "input_global_scale"
    reorders = any(x.reorders_inputs for x in schemes.values())
    return Reader(("weight_scale", "weight_packed"), (*weights, *static), read, reorders)
