#!/usr/bin/env python3
"""Generate a tune cache: `tritongemm tune`, from a clone that need not be installed."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from tritongemm.cli import main

    sys.exit(main(["tune", *sys.argv[1:]]))
