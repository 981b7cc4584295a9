"""Picks the integer MMA instruction for the kernels that issue it by inline asm."""

from tritongemm.core.hardware import Instruction
from tritongemm.core.layout import Layout
from tritongemm.core.problem import Problem

_PATH_BITS: dict[str | None, int] = {"planes": 1, "int4": 4}


def operand_bits(problem: Problem) -> int:
    """The width of the values that the tensor cores see."""
    return _PATH_BITS.get(problem.path, 8) if problem.path else problem.a.bits


def _type(operand: Layout, bits: int) -> str:
    return f"{'s' if operand.integer_type.signed else 'u'}{bits}"


def operand_types(problem: Problem) -> str:
    """The two types as PTX writes them, such as "u8.s8"."""
    bits = operand_bits(problem)
    return "b1.b1" if bits == 1 else f"{_type(problem.a, bits)}.{_type(problem.b, bits)}"


def spell(instruction: Instruction, problem: Problem) -> str:
    types = operand_types(problem)
    return f"{instruction.spell(operand_bits(problem))}.{types}{'.and.popc' * (types == 'b1.b1')}"


def needs_inline_asm(problem: Problem) -> bool:
    """Whether Triton and Gluon lack the instruction. Of the integer ones they have only s8.s8."""
    return not problem.a.dtype.is_floating_point and (
        problem.has_packed_operand or operand_types(problem) != "s8.s8"
    )
