#!/bin/sh
# Runs a command on the simulated driver, with devices of its own.
# Usage: run.sh DIRECTORY_OF_LIBCUDA COMMAND [ARGUMENT...]
set -eu

LD_LIBRARY_PATH=$1${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
GRADD_SIM_DIR=$(mktemp -d)
export LD_LIBRARY_PATH GRADD_SIM_DIR
unset CUDA_VISIBLE_DEVICES
trap 'rm -rf "$GRADD_SIM_DIR"' EXIT
trap 'exit 1' INT TERM

shift
"$@"
