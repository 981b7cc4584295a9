"""The `tritongemm` command."""

import argparse
from collections.abc import Sequence

from tritongemm.cli import bench, demo, explain, tune
from tritongemm.runtime import workers


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tritongemm", description="Matrix products in Triton.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in {"demo": demo, "explain": explain, "tune": tune, "bench": bench}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run, parser=command)
        if module is not demo:
            module.add_arguments(command)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except KeyboardInterrupt:
        workers.cancel()
        return 130
