# shellcheck shell=bash
# Set-up for ./dev: system packages, the Python environment and the builds. All of it talks on
# standard error. Expects $root.

: "${root:?}"
cache=${GRADD_DEV_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/gradd}
venv=$cache/venv
wheels=$cache/cuda
builds=$root/.build
prefix=$builds/prefix
simulator=$builds/release/tests/sim/libcuda.so.1
nccl_simulator=$builds/release/tests/sim/libnccl.so.2
cublas_simulator=$builds/release/tests/sim/libcublas.so

build_packages=(build-essential meson ninja-build pkg-config python3-dev python3-venv libgrpc-dev
    libc-ares-dev zlib1g-dev libprotobuf-c-dev protobuf-c-compiler libuv1-dev libjansson-dev
    libsystemd-dev liburing-dev libxxhash-dev libgloo-dev libssl-dev libcmocka-dev
    libmicrohttpd-dev libopenblas0-pthread scdoc)
test_packages=(clang-format clang-tidy shellcheck iproute2 openssl patchelf qemu-user)
if [[ $(uname -m) != aarch64 ]]; then
    test_packages+=(gcc-aarch64-linux-gnu libc6-dev-arm64-cross)
fi
deb_packages=(debhelper)
# For tests/system/, one to a line.
# shellcheck disable=SC2034 # ./dev uses it
system_packages=(
    fish
    "${deb_packages[@]}"
    lintian
    man-db
    systemd
    util-linux
    zsh
    slurmctld
    slurmd
    slurm-client
)

# Two ./dev at once must not install or build over each other.
locked() {
    mkdir -p "$cache"
    (
        flock 9
        "$@" 9>&-
    ) 9>"$cache/lock"
}

install_packages() {
    if ! command -v dpkg-query >/dev/null; then
        echo "dev: this is not Debian or Ubuntu, so install the equivalents of these yourself: $*"
        return
    fi
    local missing=() package as_root=()
    for package in "$@"; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    [[ ${#missing[@]} -gt 0 ]] || return 0
    echo "dev: installing ${missing[*]}"
    [[ $EUID -eq 0 ]] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

pip() {
    "$venv/bin/python" -m pip --disable-pip-version-check "$@"
}

# It unpacks torch in a fifth of pip's time, but would pass over pip's mirrors and constraints.
install_with_uv() {
    [[ ! $(pip config list) =~ index|constraint ]] || return
    [[ -x $venv/bin/uv ]] || pip install --quiet -c "$root/requirements-dev.txt" uv || return
    TMPDIR=$cache "$venv/bin/uv" pip install --quiet --no-cache --system-certs \
        --python "$venv/bin/python" -r "$1"
}

# install_requirements FILE. Most of what it installs is never imported, so none is compiled.
install_requirements() {
    local stamp=$venv/$1.installed
    cmp -s "$root/$1" "$stamp" && return
    pip --version >/dev/null 2>&1 || python3 -m venv --clear "$venv"
    echo "dev: installing $1 into $venv (this happens once; torch is several GB)"
    install_with_uv "$root/$1" || pip install --quiet --no-compile -r "$root/$1"
    cp "$root/$1" "$stamp"
}

has_nvidia_driver() {
    [[ -e /proc/driver/nvidia || -e /dev/nvidiactl ]] || command -v nvidia-smi >/dev/null
}

# The machine's own compiler, from the places where kernels/cuda/meson.build looks.
own_nvcc() {
    PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin:/usr/local/cuda/bin command -v nvcc
}

# Not into the environment, where torch has other versions of the same packages.
install_nvcc() {
    cmp -s "$root/requirements-cuda.txt" "$wheels/installed" && return
    echo "dev: there is no nvcc, so installing NVIDIA's compiler from PyPI into $wheels"
    rm -rf "$wheels"
    pip install --quiet --no-deps --target "$wheels" -r "$root/requirements-cuda.txt"
    cp "$root/requirements-cuda.txt" "$wheels/installed"
}

# For a toolkit without NCCL's header: the wheel beside NVIDIA's compiler, or else torch's.
nccl_wheel() {
    local home
    for home in "$wheels"/nvidia/nccl "$venv"/lib/python*/site-packages/nvidia/nccl; do
        [[ ! -f $home/include/nccl.h ]] || break
    done
    echo "$home"
}

# For a toolkit without cuBLAS's header: torch's wheel, which spares a download of 400 MB.
cublas_wheel() {
    local home
    for home in "$venv"/lib/python*/site-packages/nvidia/{cublas,cu13}; do
        [[ ! -f $home/include/cublas_v2.h ]] || break
    done
    echo "$home"
}

# Runs a command, and shows its output only if it fails.
quietly() {
    local output
    output=$("$@" 2>&1) || {
        echo "$output"
        return 1
    }
}

# Runs a command where meson finds the compiler and the headers that came from wheels.
with_toolkit() {
    if [[ -z $(own_nvcc) && -f $wheels/installed ]]; then
        local -x CUDA_HOME=$wheels/nvidia/cu13
    fi
    local -x NCCL_HOME=${NCCL_HOME:-$(nccl_wheel)} CUBLAS_HOME=${CUBLAS_HOME:-$(cublas_wheel)}
    "$@"
}

# configure NAME [MESON OPTIONS]
configure() {
    local directory=$builds/$1 options
    shift
    options="$root $(own_nvcc || true) $*"
    # Options and absolute paths are baked into a build, so a change of either starts it afresh.
    if [[ $(cat "$directory/options" 2>/dev/null) != "$options" ]]; then
        echo "dev: building in $directory"
        rm -rf "$directory"
        with_toolkit quietly meson setup "$directory" "$root" -Dtests=true "$@"
        echo "$options" >"$directory/options"
    fi
}

# build NAME [MESON OPTIONS]
build() {
    # DeepSpeed brings another ninja, and each version rebuilds all that the other has built.
    local PATH=${PATH//"$venv/bin:"/}
    configure "$@"
    with_toolkit quietly ninja -C "$builds/$1"
}

has_environment() {
    [[ -x $venv/bin/python ]] &&
        cmp -s "$root/requirements-dev.txt" "$venv/requirements-dev.txt.installed"
}

install_environment() {
    [[ -f $venv/requirements-dev.txt.installed && -x $venv/bin/python ]] || rm -rf "$venv"
    install_requirements requirements-dev.txt
    # This compiles the part that is imported most.
    env -u PYTHONDONTWRITEBYTECODE "$venv/bin/python" -c \
        'import torch._dynamo; from transformers import GPT2LMHeadModel, Trainer'
}

# Whether the build can do without the compiler and the headers that come from wheels.
has_whole_toolkit() {
    [[ -n $(own_nvcc) ]] &&
        "$(own_nvcc)" -M -x c++ -include nccl.h -include cublas_v2.h /dev/null &>/dev/null
}

build_release() {
    if [[ -z $(own_nvcc) ]] && { [[ -n ${needs_cuda:-} ]] || has_nvidia_driver; }; then
        install_nvcc
    fi
    build release --prefix "$prefix" --libdir lib
    quietly meson install -C "$builds/release" --no-rebuild --only-changed
}

set_up() {
    local packages=("${build_packages[@]}" "$@")
    if has_environment; then
        install_packages "${packages[@]}"
        build_release
        return
    fi
    python3 -c 'import ensurepip' 2>/dev/null || install_packages "${packages[@]}"
    # The two overlap. Unlike a background job, a pipeline stops at Ctrl-C.
    {
        install_environment >&2
        echo installed
    } | {
        install_packages "${packages[@]}" </dev/null
        if has_whole_toolkit; then
            build_release </dev/null
        fi
        read -r
    }
    build_release
}

# prepare [MORE PACKAGES]: afterwards, PATH has gradd, gradctl and the environment's python.
prepare() {
    locked set_up "$@" >&2
    export PATH=$prefix/bin:$venv/bin:$PATH
    export PYTHONPATH=$root/client/python${PYTHONPATH:+:$PYTHONPATH}
    export PKG_CONFIG_PATH=$prefix/lib/pkgconfig${PKG_CONFIG_PATH:+:$PKG_CONFIG_PATH}
    export LD_LIBRARY_PATH=$prefix/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    export GRADD_BUILD=$builds/release
}

# The same, with the GPU code and the simulated driver built even on a machine without a GPU.
prepare_with_cuda() {
    local needs_cuda=yes
    prepare "$@"
    if [[ ! -f $simulator || ! -f $nccl_simulator || ! -f $cublas_simulator ]]; then
        echo "dev: nvcc does not work, or there is no nccl.h (set NCCL_HOME) or cublas_v2.h (set" \
            "CUBLAS_HOME); see" \
            "$builds/release/meson-logs/meson-log.txt" >&2
        rm "$builds/release/options" # so that the next run looks again
        return 1
    fi
}
