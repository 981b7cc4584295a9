"""Environment variables that turn something on or off."""

import os


def is_on(name: str, default: bool) -> bool:
    if (given := os.environ.get(name, "").strip()) not in ("", "0", "1"):
        raise ValueError(f"{name} is {given!r}; it can be 1, 0, or unset")
    return given == "1" if given else default
