#!/usr/bin/env bash
# On Linux the usual torch brings 5 GB of CUDA. With no NVIDIA GPU, this installs the CPU build first, if one can be had.
# Usage: cpu_torch.sh VENV/bin
set -uo pipefail
bin=$1

if [[ $(uname) != Linux ]] || nvidia-smi &>/dev/null || "$bin/uv" pip show --python "$bin/python" torch &>/dev/null; then
    exit 0
fi

# pip's configured sources come first, since a machine behind a mirror may not reach PyTorch's own index.
version=$("$bin/pip" index versions torch 2>/dev/null | grep -oE '[0-9.]+\+cpu' | head -n 1)
if [[ $version ]]; then
    "$bin/pip" install --quiet --no-deps --no-compile "torch==$version"
else
    "$bin/uv" pip install --quiet --python "$bin/python" --no-deps --torch-backend=cpu torch 2>/dev/null
fi || echo "The CPU build of torch is out of reach, so the usual one is installed, with CUDA."
