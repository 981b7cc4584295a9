"""`TritonGemmConfig`, and the record of a model's quantized layers that is saved in it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from transformers.utils.quantization_config import QuantizationConfigMixin

from tritongemm.core.dtypes import type_name
from tritongemm.core.packing import PACKED_BY_NAME, PackedDtype
from tritongemm.nn import QuantLinear

METHOD = "tritongemm"
VERSION = 1  # of what `config.json` stores

_OPTIONS = ("weight_dtype", "group_size", "activation_dtype", "scale_dtype")


def _type_of(option: str, name: Any) -> Any:
    if not isinstance(name, str):
        return name
    dtype = PACKED_BY_NAME.get(name) or getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype | PackedDtype):
        raise ValueError(
            f"{option} is {name!r}; it must be a type, or a name such as 'uint4', 'int8' or "
            "'float8_e4m3fn'"
        )
    return dtype


def layer_options(named: Mapping[str, Any]) -> dict[str, Any]:
    """A quantized layer's arguments, from those that have types by name."""
    return {x: named[x] if x == "group_size" else _type_of(x, named[x]) for x in _OPTIONS}


def _by_name(options: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `layer_options`."""
    return {
        name: type_name(x) if isinstance(x, torch.dtype | PackedDtype) else x
        for name, x in options.items()
    }


class TritonGemmConfig(QuantizationConfigMixin):
    """How `from_pretrained` quantizes a float checkpoint: its linear layers, and its experts.

    Args:
        weight_dtype, group_size, activation_dtype, scale_dtype: as for `QuantLinear`. A type may
            also go by its name.
        skip: layers to leave as floats, by default the output layer. Each is one or more whole
            parts of a name, and may have wildcards: `"down_proj"`, `"layers.0"`, `"*_head"`.

    Example:
        >>> from tritongemm.integrations.transformers import TritonGemmConfig
        >>> TritonGemmConfig(tg.int4, skip=["lm_head", "vision_tower"]).weight_dtype
        'int4'
    """

    # Those of a quantized checkpoint: ours has the first, and another maker's has the second.
    layers: list[dict[str, Any]] | None = None  # each has `_OPTIONS`, and the "names" that use them
    source: dict[str, Any] | None = None

    def __init__(
        self,
        weight_dtype: Any = "uint4",
        *,
        group_size: int | str | None = "auto",
        activation_dtype: Any = None,
        scale_dtype: Any = None,
        skip: Sequence[str] | None = None,
    ) -> None:
        given = weight_dtype, group_size, activation_dtype, scale_dtype
        options = layer_options(dict(zip(_OPTIONS, given, strict=True)))
        layer = QuantLinear(1, 1, **options, device="meta")  # which checks them
        if isinstance(skip, str) or not all(isinstance(each, str) for each in skip or ()):
            raise TypeError(f"skip is {skip!r}; it must be a list of names")
        self.quant_method = METHOD
        names, self.group_size = _by_name(options), layer.group_size
        self.weight_dtype, self.activation_dtype = names["weight_dtype"], names["activation_dtype"]
        self.scale_dtype = names["scale_dtype"]
        self.skip = None if skip is None else list(skip)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any], return_unused_kwargs: bool = False) -> Any:
        own = {name: x for name, x in fields.items() if name != "quant_method"}
        if (version := own.pop("version", VERSION)) != VERSION:
            raise ValueError(
                f"this model was saved in format {version}, and this release reads format "
                f"{VERSION}; upgrade tritongemm"
            )
        stored = own.pop("layers", None), own.pop("source", None)
        config = cls(**own)
        config.layers, config.source = stored
        return (config, {}) if return_unused_kwargs else config

    def to_dict(self) -> dict[str, Any]:
        fields = vars(self).items()
        present = {name: x for name, x in fields if x or name not in ("layers", "source")}
        return copy.deepcopy(present) | {"version": VERSION}

    def recording(self, layers: Mapping[str, Mapping[str, Any]]) -> Self:
        """A config that loads these layers, each with its options. Its own are the commonest."""
        groups: dict[tuple[Any, ...], list[str]] = {}
        for name, options in layers.items():
            groups.setdefault(tuple(_by_name(options).items()), []).append(name)
        commonest = max(groups, key=lambda options: len(groups[options]))
        config = type(self)(**dict(commonest), skip=self.skip)
        config.layers = [dict(options) | {"names": names} for options, names in groups.items()]
        return config
