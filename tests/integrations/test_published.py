"""Checkpoints that other packages wrote give those packages' weights and logits."""

import importlib.util
import json

import pytest
import torch
from safetensors.torch import load_file

from tests.integrations import makers, models
from tests.integrations.models import error, logits, small
from tests.support import DEVICE, run_python
from tritongemm.integrations.transformers import from_pretrained

# The logits' error: float16's rounding, and that of each side's activations.
FLOAT16, INT8, FLOAT8, FLOAT4 = 2**-8, 2**-4, 2**-3, 2**-1


def check(folder, architecture, maker, options, tolerance, to_theirs=None):
    small(architecture).save_pretrained(folder / "floats")
    if maker not in ("fp8", "mxfp4") and not importlib.util.find_spec(maker):
        pytest.skip(f"needs {maker}")
    if maker in ("gptqmodel", "modelopt"):
        arguments = "-m", makers.__name__, maker, folder, json.dumps(options)
        finished = run_python(*arguments, CUDA_VISIBLE_DEVICES="")
        assert finished.returncode == 0, finished.stderr
        weights, theirs = torch.load(folder / "expected.pt")
    else:
        weights, theirs = getattr(makers, maker)(folder, **options)
    model = from_pretrained(folder / "quantized", device_map=DEVICE, dtype=torch.float16)

    # AWQ also changes the norms.
    kept = load_file(folder / "quantized/model.safetensors")
    tensors = {
        key: weights[key] if key in weights else kept[key]
        for key in load_file(folder / "floats/model.safetensors")
    }
    shelf = folder / "decoded"
    shelf.mkdir()
    (shelf / "floats").symlink_to(folder / "floats")
    floats = models.load(makers.write(shelf, tensors, None), dtype=torch.float16)
    ours = models.decoded(model, floats)
    assert len(ours) == {"llama": 7, "gpt_oss": 2}.get(architecture, 6)
    # compressed-tensors decodes NVFP4 through bfloat16.
    close = 2**-7 if "NVFP4" in str(options) else 2**-10 if maker in ("modelopt", "fp8") else 0
    for name, matrix in ours.items():
        torch.testing.assert_close(matrix, floats.get_parameter(name).data, rtol=close, atol=0)
    got = logits(model)
    assert error(got, models.float_logits(floats)) < tolerance
    assert theirs is None or error(got, theirs) < (to_theirs or 2 * tolerance)

    model.save_pretrained(folder / "saved")
    again = models.load(folder / "saved", device_map=DEVICE)
    models.assert_same_bits(model, again)
    assert torch.equal(logits(again), got)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("architecture", "groups", "tolerance"),
    [
        ("llama", {"W4A16_ASYM": ["re:.*mlp"], "W8A8": ["Linear"], "FP8": ["re:.*o_proj"]}, FLOAT8),
        *(
            ("llama", {name: ["Linear"]}, FLOAT16)
            for name in ("W4A16", "W4A16_ASYM", "W8A16", "W3A16")
        ),
        ("llama", {"W8A8": ["Linear"]}, INT8),
        *(("llama", {name: ["Linear"]}, FLOAT8) for name in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK")),
        ("llama", {"NVFP4A16": ["Linear"]}, 2**-6),
        ("qwen3_moe", {"NVFP4": ["Linear"]}, 2**-6),
        ("llama", {"NVFP4": ["Linear"]}, 2**-6),
        *(("mixtral", {name: ["Linear"]}, FLOAT16) for name in ("W4A16", "W4A16_ASYM", "W8A16")),
        ("mixtral", {"W8A8": ["Linear"]}, INT8),
        *(("qwen3_moe", {name: ["Linear"]}, FLOAT8) for name in ("FP8", "FP8_BLOCK")),
    ],
    ids=lambda each: "+".join(each) if isinstance(each, dict) else None,
)
def test_compressed_tensors(tmp_path, architecture, groups, tolerance):
    options = {"groups": groups, "runs": architecture == "llama"}
    check(
        tmp_path,
        architecture,
        "compressed_tensors",
        options,
        tolerance,
        FLOAT4 if "NVFP4" in groups else None,
    )


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("architecture", "options"),
    [("qwen3_moe", {}), ("llama", {}), ("llama", {"scale_fmt": "ue8m0"})],
    ids=str,
)
def test_block_scaled_float8(tmp_path, architecture, options):
    check(tmp_path, architecture, "fp8", options, FLOAT8)


def test_mxfp4(tmp_path):
    check(tmp_path, "gpt_oss", "mxfp4", {}, FLOAT16)


@pytest.mark.sweep
@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_modelopt(tmp_path, architecture):
    check(tmp_path, architecture, "modelopt", {}, FLOAT16)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"desc_act": True, "dynamic": {r"+:.*mlp.*": {"bits": 8, "group_size": 64}}}),
        ("llama", {"bits": 3}),
        ("llama", {"bits": 2, "format": "gptq_v2"}),
        ("llama", {"quant_method": "awq", "format": "gemm"}),
        ("qwen3_moe", {}),
        ("qwen3_moe", {"quant_method": "awq", "format": "gemm"}),
    ],
    ids=str,
)
def test_gptq_and_awq(tmp_path, architecture, options):
    options = {"bits": 4, "group_size": 32, "sym": False} | options
    check(tmp_path, architecture, "gptqmodel", options, FLOAT16)
