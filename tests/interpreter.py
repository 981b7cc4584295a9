"""Halves the time that Triton's interpreter takes.

It patches `triton.language` again at each call of a helper, though the launch has just done so.
"""

import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction


def patch_once_a_launch():
    patching_call = InterpretedFunction.__call__

    def call(helper, *arguments, **keywords):
        if helper.fn.__globals__.get("tl") is tl:
            return helper.rewrite()(*arguments, **keywords)
        return patching_call(helper, *arguments, **keywords)

    InterpretedFunction.__call__ = call
