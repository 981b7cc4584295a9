"""The code in the README, the docs, the docstrings and the examples runs, and is right."""

import doctest
import inspect
import linecache
import re
import runpy

import pytest
import torch
import torch.nn.functional as F

import tritongemm as tg
from tests.support import DEVICE, ROOT
from tritongemm.ops.common import unfused
from tritongemm.testing import accuracy, reference

pytestmark = [pytest.mark.each_triton, pytest.mark.each_torch]


def run_page(name, renamed=()):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(), re.DOTALL)
    source, names = "\n".join(blocks).replace('"cuda"', f'"{DEVICE}"'), {"__name__": __name__}
    for old, new in renamed:
        source = source.replace(f'"{old}"', f'"{new}"')
    file = f"code of {name}"
    linecache.cache[file] = 0, None, source.splitlines(True), file  # Triton reads its source
    exec(compile(source, file, "exec"), names)
    return names


API_PAGE = runpy.run_path(str(ROOT / "scripts/api_page.py"))
PUBLIC = [public for _, public in API_PAGE["public_names"]()]


@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__qualname__)
def test_each_public_name_has_an_example_that_holds(public):
    if "transformers" in public.__module__:
        pytest.importorskip("transformers", "5.17")
    text = inspect.getdoc(public).replace('"cuda"', f'"{DEVICE}"')
    names = {"torch": torch, "tg": tg}
    example = doctest.DocTestParser().get_doctest(text, names, public.__qualname__, None, 0)
    outcome = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(example)
    assert outcome.attempted
    assert not outcome.failed


@pytest.mark.gpu
def test_the_readme():
    made = run_page("README.md")
    x, w = made["x"], made["w"]
    assert accuracy.error_ratio(made["y"], x, w.T) <= 1
    assert accuracy.error_ratio(made["h"], x, w.T, alpha=0.125, activation="gelu") <= 1
    assert torch.equal(made["signs"], reference.gemm((x > 0) * 2 - 1, (w.T > 0) * 2 - 1))


def test_the_float8_page():
    made = run_page("docs/float8.md")
    x, exact = made["x"], made["x"].double() @ made["w"].double().T
    assert (made["y"] - exact).norm() < 0.05 * exact.norm()
    assert accuracy.error_ratio(made["z"], x.bfloat16(), made["b"].unpack(), alpha=0.25) <= 1


def test_the_dense_page():
    made = run_page("docs/dense.md")
    a, b = made["a"], made["b"]
    torch.testing.assert_close(made["y"], a @ b)
    torch.testing.assert_close(made["h"], F.silu(a @ b + made["bias"]))
    torch.testing.assert_close(made["c"], 1 - a @ b)
    torch.testing.assert_close(made["gram"], 0.5j * made["z"].mH @ made["z"])
    torch.testing.assert_close(made["covariance"], a.mT @ a / 48)
    torch.testing.assert_close(made["rest"], 1 - (b @ b.T).tril())
    x, w = made["xq"].double() - made["x_zero"], made["wq"].double() - made["w_zero"][:, None]
    assert torch.equal(made["exact"], (x @ w.T).int())
    torch.testing.assert_close(made["real"], (x @ w.T * made["scale"]).float(), rtol=0, atol=1e-4)


def test_the_emulation_page():
    made = run_page("docs/emulation.md")
    assert accuracy.bound_ratios(made["y"][:4, :4], made["a"][:4], made["b"][:, :4]).max() <= 1
    assert made["plan"].most_moduli == 18


def test_the_packed_page():
    made = run_page("docs/packed.md")
    exact = reference.gemm(made["x"], made["w"].T)
    assert torch.equal(made["y"], exact)
    assert torch.equal(made["h"].unpack(), (0.05 * exact.float()).round().clamp(0, 3))
    assert made["data"].tolist() == [0xF1, 0x00]
    assert made["again"].unpack().tolist() == [1, -2, 3]


def test_the_convolution_page():
    made = run_page("docs/convolution.md")
    exact = reference.conv2d(made["x"].unpack(), made["w"].unpack(), padding=1)
    assert torch.equal(made["sums"], exact)
    pooled = unfused.pool2d(exact / 64 + 1, "max")
    assert torch.equal(made["y"].unpack(), pooled.round().clamp(0, 3))
    x = (made["xq"].double() - made["zero"]).permute(0, 3, 1, 2)
    shifted = made["wq"] - made["w_zero"].view(-1, 1, 1, 1)
    for name, w in (("exact", made["w"].unpack()), ("both", shifted)):
        expected = F.conv2d(x, w.double().permute(0, 3, 1, 2), padding=1).permute(0, 2, 3, 1)
        assert torch.equal(made[name], expected.round().int())
    assert torch.equal(made["real"], made["exact"] / 64)


def test_the_search_page():
    made = run_page("docs/search.md")
    bits = torch.from_numpy(made["embeddings"] > 0).to(DEVICE)
    distances, rows = reference.binary_topk(bits[:2], bits, 5)
    assert torch.equal(made["distances"], distances)
    assert torch.equal(made["rows"], rows)
    assert torch.equal(made["similar"], reference.binary_scores(bits[:2], bits, "tanimoto"))
    exact = (bits & bits[1]).sum(1).double() / (bits | bits[1]).sum(1)
    assert torch.equal(made["second"], (exact >= 0.4).nonzero()[:, 0])
    assert made["copies"].tolist() == [[500], [501]]
    assert torch.equal(made["recent"].to_bytes()[:100], made["data"][400:])
    assert torch.equal(made["ubinary"], made["data"])


def test_the_gather_scatter_page():
    made = run_page("docs/gather-scatter.md")
    a, b, y = made["a"], made["b"], made["y"]
    torch.testing.assert_close(y[1], (a[3] + a[0]) @ b)
    assert not y[[0, 2, 3]].any()
    tokens, experts = made["x"][made["order"] // 2], made["experts"].flatten()[made["order"]]
    torch.testing.assert_close(made["h"], torch.einsum("tk,tkn->tn", tokens, made["w"][experts]))
    torch.testing.assert_close(
        made["per_expert"][1], tokens[experts == 1].T @ made["h"][experts == 1]
    )


def test_the_experts_page():
    made = run_page("docs/experts.md")
    x, w, close = made["x"], made["gate_up"].requires_grad_(), {"rtol": 1e-4, "atol": 1e-3}
    product = x @ w.T
    torch.testing.assert_close(made["hidden"], F.silu(product[:, :48]) * product[:, 48:], **close)
    gate, up = product[:, ::2].clamp(max=7), product[:, 1::2].clamp(-7, 7)
    expected = (up + 1) * gate * torch.sigmoid(1.702 * gate)
    torch.testing.assert_close(made["y"], expected, **close)
    again = tg.gemm(x, w.T, activation=made["clamped"], gated="interleaved")
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), w) for y in (again, expected)), **close
    )
    layer = x, made["experts_up"], made["down"], made["ids"], made["scores"].softmax(-1)
    assert accuracy.layer_error_ratio(made["out"], reference.moe(*layer), torch.float32) <= 1


def test_the_pytorch_page():
    pytest.importorskip("transformers", "5")
    made = run_page("docs/pytorch.md")
    assert made["mixtral"].config._experts_implementation == "tritongemm"
    assert made["y"].dtype == torch.float16
    assert type(made["model"][2]) is tg.nn.Linear
    assert (made["model"][2].bias.grad == 10).all()


def test_the_quantization_page():
    made = run_page("docs/quantization.md")
    assert torch.equal(made["y"], made["same"])
    torch.testing.assert_close(
        made["w8a8"](made["x"]), made["linear"](made["x"]), rtol=0, atol=0.03
    )


def test_the_tiles_page():
    made = run_page("docs/tiles.md")
    torch.testing.assert_close(made["forced"], made["a"] @ made["b"])
    assert made["plan"].config in made["tiles"]


@pytest.mark.sweep
def test_the_moe_example_learns_as_plain_torch_does():
    made = runpy.run_path(str(ROOT / "examples" / "moe_layer.py"))
    torch.testing.assert_close(made["losses"], made["expected"], rtol=1e-5, atol=0)
    assert made["losses"][-1] < made["losses"][0] / 2


@pytest.mark.parametrize(
    ("name", "bound"),
    [
        ("int8_layer", 0.02),
        ("blocked_cholesky", 1e-14),
        ("muon_step", 0.02),  # torch's own steps round to bfloat16 too
        ("sparse_conv3d", 2**-11),
        ("schur_update", 1e-15),
    ],
)
def test_examples(name, bound, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert float(capsys.readouterr().out.split()[-1]) < bound
