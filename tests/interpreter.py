"""Spares Triton's interpreter two kinds of needless work.

- It patches `triton.language` again at each call of a helper, though the launch has just done so.
- It tests each integer operation for overflow, and then asserts nothing.
"""

import dataclasses

import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, interpreter_builder


def speed_up_interpreter():
    patching_call = InterpretedFunction.__call__

    def call(helper, *arguments, **keywords):
        if helper.fn.__globals__.get("tl") is tl:
            return helper.rewrite()(*arguments, **keywords)
        return patching_call(helper, *arguments, **keywords)

    InterpretedFunction.__call__ = call
    options = interpreter_builder.options
    interpreter_builder.options = dataclasses.replace(options, sanitize_overflow=False)
