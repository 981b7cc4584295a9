"""Rewrite docs/api.md from the docstrings. Needs no GPU."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tritongemm as tg

PAGE = Path(__file__).parents[1] / "docs/api.md"
HEADER = """# API reference

`import tritongemm as tg`. `scripts/api_page.py` makes this page from the docstrings.
The packed types are `tg.uint1` to `tg.uint7`, `tg.int1` to `tg.int7` and `tg.float4`, each a
`tg.PackedDtype`.
"""


def public_names(owner: Any = tg, path: str = "tg") -> Iterator[tuple[str, Any]]:
    """Each public function and class, and each method whose docstring has an example."""
    for name in sorted(owner.__all__, key=str.lower):
        found = getattr(owner, name)
        if inspect.ismodule(found):
            yield from public_names(found, f"{path}.{name}")
        elif callable(found):
            yield f"{path}.{name}", found
            classes = found.__mro__ if inspect.isclass(found) else ()
            ours = [each for each in classes if each.__module__.startswith("tritongemm")]
            for method in dict.fromkeys(name for each in ours for name in vars(each)):
                text = getattr(found, method, None).__doc__ if not method.startswith("_") else None
                if text and "Example:" in text:
                    yield f"{path}.{name}.{method}", getattr(found, method)


def signature(name: str, public: Any) -> str:
    """Without annotations, which name private types."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(public).parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    text = f"{name}{inspect.Signature(parameters)}".replace("tritongemm.", "tg.")
    return textwrap.fill(text, 100, subsequent_indent="    ")


def as_markdown(paragraph: str) -> str:
    title, _, rest = paragraph.partition("\n")
    body = textwrap.dedent(rest)
    if title == "Example:":
        return f"```pycon\n{body}\n```"
    if title in ("Args:", "Attributes:"):
        body = re.sub(r"(?m)^    ", "  ", body)
        return re.sub(r"(?m)^(\w[\w, ]*):", r"- **`\1`**:", body)
    return paragraph


def section(name: str, public: Any) -> str:
    paragraphs = "\n\n".join(map(as_markdown, inspect.getdoc(public).split("\n\n")))
    is_made_elsewhere = public in (tg.PackedTensor, tg.PackedDtype, tg.Plan)
    call = "" if is_made_elsewhere else f"```python\n{signature(name, public)}\n```\n\n"
    return f"## {name}\n\n{call}{paragraphs}\n"


def page() -> str:
    return "\n".join([HEADER, *(section(name, public) for name, public in public_names())])


if __name__ == "__main__":
    PAGE.write_text(page())
