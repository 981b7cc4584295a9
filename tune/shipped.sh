#!/usr/bin/env bash
# Makes the shipped table for this GPU. Arguments, such as --force, go to generate.py.
set -euo pipefail
cd "$(dirname "$0")"
generate() { python3 generate.py "$@" --output ../tritongemm/tuning/tables; }

generate shapes/llm.csv --dtype fp16 bf16 int8 "$@"
generate shapes/squares.csv --dtype fp16 bf16 --layout nn nt tn tt "$@"
generate shapes/squares.csv --dtype int8 fp32 tf32 tf32x3 --layout nn nt "$@"
generate shapes/fp64.csv --layout nn nt "$@"
generate shapes/packed.csv "$@"
