#!/usr/bin/env bash
# Builds .venv-ascend, in which the Ascend tests run. It is apart because Triton-Ascend installs itself as `triton`.
# Needs Debian 12 or later, gcc, and Python 3.10 or 3.11 as python3.
# Given a site-packages folder that holds torch 2.13.0, it reads torch from there.
set -euo pipefail
cd "$(dirname "$0")/../.."

.ci/debian_packages libmlir-19 llvm-19 mlir-19-tools
python3 -m venv .venv-ascend
pip=(.venv-ascend/bin/pip --quiet --disable-pip-version-check)
if [ $# = 1 ]; then
    echo "$1" >"$(echo .venv-ascend/lib/python3*/site-packages)/torch.pth"
else
    "${pip[@]}" install --no-compile torch==2.13.0
fi
# The steps of docs/ascend.md, so the resolver chooses torch-npu.
"${pip[@]}" install --no-compile --editable ".[npu]" "torch==$(.venv-ascend/bin/python -c 'import torch; print(torch.__version__)')"
# A CUDA build of torch brings NVIDIA's Triton, which shares its folder with Ascend's. It will do where there is no NPU.
if .venv-ascend/bin/pip show triton &>/dev/null; then
    "${pip[@]}" uninstall --yes triton triton-ascend
fi
"${pip[@]}" install --no-compile triton-ascend==3.2.0 ascendnpu-ir==1.2.0 hypothesis pytest pytest-xdist
