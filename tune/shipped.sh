#!/usr/bin/env bash
# Makes the shipped table for this GPU. With --force it also times what is there already.
set -euo pipefail
cd "$(dirname "$0")"
tables=../tritongemm/autotune/tables
generate() { python3 generate.py "$@" --within 1.5 --output $tables; }

# The fitted model covers larger products of these kinds.
generate 128x128x128 256x256x256 512x512x512 --dtype fp16 bf16 --layout nn nt tn tt "$@"
generate 128x128x128 256x256x256 --dtype tf32 --layout nn nt "$@"
generate 128x128x128 256x256x256 512x512x512 768x768x768 --dtype int8 --layout nt "$@"
generate 128x128x128 256x256x256 --dtype fp8-rows fp8-blocks --layout nt "$@"

generate shapes/squares.csv --dtype int8 --layout nn "$@"
generate shapes/squares.csv --dtype fp32 tf32x3 --layout nn nt "$@"
generate shapes/fp64.csv --layout nn nt "$@"
generate shapes/packed.csv "$@"
generate shapes/weights.csv --dtype int4-fp16 int4-bf16 uint4-fp16 uint4-bf16 "$@"
generate shapes/weights.csv --dtype e4m3-bf16 mxfp4-bf16 nvfp4-bf16 "$@"
PYTHONPATH=..${PYTHONPATH:+:$PYTHONPATH} python3 layers.py "$@" --output $tables
