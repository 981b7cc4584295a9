"""Succeeds if this Python has the project's dependencies, and those of the extra that is named."""

import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def is_met(line: str) -> bool:
    needed = Requirement(line)
    if needed.name == PROJECT["name"]:
        extras = [PROJECT["optional-dependencies"][extra] for extra in needed.extras]
        return all(map(is_met, sum(extras, PROJECT["dependencies"])))
    try:
        return needed.specifier.contains(metadata.version(needed.name), prereleases=True)
    except metadata.PackageNotFoundError:
        return False


sys.exit(not is_met(f"{PROJECT['name']}[{sys.argv[1]}]"))
