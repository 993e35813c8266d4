#!/usr/bin/env bash
# Makes one environment for each peer, since they cannot share one: benchmarks/environments.sh FOLDER
# FFCV is compiled, and needs Debian's libopencv-dev, libturbojpeg0-dev and pkg-config.
set -euo pipefail

make() {
    [ -d "$1" ] || python3 -m venv "$1"
    "$1/bin/pip" install -q "${@:2}"
}

mkdir -p "$1" && cd "$1"
make torch torch==2.14.1 torchvision==0.29.1 pillow
make tf tensorflow-cpu pillow
make dali nvidia-dali-cuda120 numpy
make ffcv torch==2.13.0 'numpy<2' 'opencv-python-headless<4.11' numba pillow wheel setuptools
make ffcv ffcv 'numpy<2'
