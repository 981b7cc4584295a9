"""Triton's cache of compiled kernels must see every change to a kernel's traits."""

import pytest

from tests.support import run_python

PROGRAM = """
import triton
from tritongemm.device.epilogue.apply import Step

@triton.jit
def activation(x):
    return {}

print(Step(apply=None, option=activation))
"""


@pytest.mark.each_triton
def test_traits_change_with_the_source_of_a_function_in_them(tmp_path):
    def described(expression):
        (script := tmp_path / "script.py").write_text(PROGRAM.format(expression))
        return run_python(script, TRITON_INTERPRET=None).stdout

    first, second = described("x + 1"), described("x + 2")
    assert first.startswith("Step(")
    assert first != second
