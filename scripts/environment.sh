# Sourced by the other scripts. `use_python [EXTRA]` sets $python to one that has the project's
# dependencies and that extra's: the current one if it does, else the one in .venv.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cd "$root"

has_dependencies() { "$1" scripts/has_dependencies.py "${2:-}" 2>/dev/null; }

install_project() { "$python" -m pip install -q -e "$1"; }

install_cpu_torch() {
  local found
  found=$("$python" -m pip index versions torch 2>/dev/null | grep -oE '[0-9.]+\+cpu' | head -n 1 || true)
  if [ -n "$found" ]; then
    "$python" -m pip install -q "torch==$found"
  else
    "$python" -m pip install -q torch --index-url https://download.pytorch.org/whl/cpu
  fi
}

use_venv() {
  python=$root/.venv/bin/python
  has_dependencies "$python" "${1:-}" && return
  echo "Installing dependencies into .venv; this takes a few minutes, once." >&2
  python3 -m venv .venv
  # With a GPU, pip takes torch's CUDA build and the Triton that it pins.
  nvidia-smi -L >/dev/null 2>&1 || install_cpu_torch
  install_project ".${1:+[$1]}"
}

use_python() {
  if [ "$(uname -s)" != Linux ]; then
    echo "tritongemm needs Linux: Triton has no build for $(uname -s)." >&2
    exit 1
  fi
  python=python3
  has_dependencies "$python" "${1:-}" || use_venv "${1:-}"
}
