# shellcheck shell=bash
# The linters and tests of ./dev. Expects scripts/setup.sh, and `prepare` to have run.

: "${root:?}" "${builds:?}" "${simulator:?}"

c_sources() {
    find bench checkup client common daemon examples gpu kernels tests -name '*.[ch]' | sort
}

formatted_sources() {
    c_sources
    find daemon kernels tests -name '*.cu' -o -name '*.cuh' -o -name '*.cc' -o -name '*.hh' | sort
}

# The flags by which the build finds CUDA's, NCCL's and cuBLAS's headers; nothing if it has no toolkit.
cuda_flags() {
    sed -n '/gpu\/driver\.c"/p' "$builds/release/compile_commands.json" | tr ' ' '\n' |
        sed -n '/^-isystem/p; /^-idirafter/p'
}

# Without the toolkit, whatever includes its headers cannot be compiled.
compilable_sources() {
    if [[ -n $(cuda_flags) ]]; then
        c_sources
    else
        c_sources | grep -Ev '^(gpu|tests/gpu|tests/sim)/'
        printf '%s\n' gpu/*absent.c gpu/communicator.h gpu/gpu.h gpu/products.h
    fi
}

run_formatters() {
    cd "$root" || return
    formatted_sources | xargs clang-format -i
    ruff check --quiet --fix-only .
    ruff format --quiet .
    python scripts/reference.py page --write docs/settings.md
}

run_linters() {
    cd "$root" || return
    run_quick_linters
    start_slow_linters
    finish_slow_linters
}

run_quick_linters() {
    echo "dev: clang-format, shellcheck, ruff, layers" >&2
    formatted_sources | xargs clang-format --dry-run --Werror
    shellcheck --external-sources dev .ci/run scripts/*.sh scripts/gpu-check tests/sim/run.sh \
        client/gradctl/completion/gradctl.bash systemd/slurm/{epilog,*.sbatch} \
        kernels/cuda/keep.sh tests/system/*.sh
    ruff check --quiet .
    ruff format --quiet --check .
    python scripts/layers.py
}

# start_slow_linters [CLANG-TIDY OPTIONS]
# They take only the processor time that nothing else wants, of which builds and tests leave minutes.
start_slow_linters() {
    set -m # a process group of their own, which can be ended as one
    (
        chrt --idle --pid 0 "$BASHPID" || true # a sandbox may not allow it
        # The analyzer chases pointers through a large heap, which is a tenth faster in huge pages.
        export GLIBC_TUNABLES=glibc.malloc.hugetlb=1
        mypy --no-error-summary
        compilable_sources | grep '\.c$' |
            quietly xargs -P "$(nproc)" -n 2 clang-tidy --quiet -p "$builds/release" "$@"
        check_headers
    ) </dev/null &
    slow_linters=$!
    set +m
    trap 'kill -- "-$slow_linters" 2>/dev/null || true' EXIT
}

finish_slow_linters() {
    echo "dev: mypy, clang-tidy" >&2
    wait "$slow_linters"
    trap - EXIT
}

# Each header must compile alone. Those of one instruction set are covered by their variant.
check_headers() {
    local cuda
    mapfile -t cuda < <(cuda_flags)
    compilable_sources | grep '\.h$' | grep -v '^kernels/vec/' |
        xargs -P "$(nproc)" -n 8 cc -fsyntax-only -w -Werror=implicit-function-declaration \
            -D_GNU_SOURCE -I. -Iclient/include -I"$builds/release" "${cuda[@]}"
}

build_for_tests() {
    # -g1 is all that a sanitizer's report needs, and compiles in two thirds of the time.
    # UBSan traps, and ASan reports where: UBSan's own reports take 12 MB in each process, which
    # every one of thousands would search for leaks.
    local traps=-fsanitize-undefined-trap-on-error
    build sanitized --buildtype debugoptimized --werror -Db_sanitize=address,undefined \
        -Dcrash_points=true -Db_lundef=false \
        -Dfatbin="$builds/release/kernels/cuda/kernels.fatbin" \
        -Dsimulator="$(dirname "$simulator")" \
        -D{c,cpp}_args="$traps -g1" -D{c,cpp}_link_args=$traps
    if [[ $(uname -m) != aarch64 ]]; then
        build aarch64 --werror -Dkernels_only=true --cross-file "$root/tests/c/aarch64.ini"
    fi
}

run_tests() {
    cd "$root" || return
    if [[ $# -eq 0 ]]; then
        run_quick_linters
        # A third of the analyzer's usual steps for each function, which takes a third of the time.
        start_slow_linters --extra-arg={-Xclang,-analyzer-config,-Xclang,max-nodes=75000}
    fi
    locked build_for_tests >&2
    unset PYTHONDONTWRITEBYTECODE # or each of a thousand ranks compiles the tests' modules again
    # A daemon's quarantine, 256 MB by default, makes each runner slower to fork. The 2 keeps
    # CMocka from taking a trap, which it would report without a stack.
    export ASAN_OPTIONS=quarantine_size_mb=32:handle_sigill=2:handle_sigtrap=1:${ASAN_OPTIONS:-}
    export GRADD_BUILD_SANITIZED=$builds/sanitized
    export GRADD_SIM_LIBRARY=$simulator
    [[ $(uname -m) == aarch64 ]] || export GRADD_BUILD_AARCH64=$builds/aarch64
    if [[ $# -gt 0 ]]; then
        python -m pytest -q --ignore tests/system "$@"
        return
    fi
    meson test -C "$builds/sanitized" --no-rebuild --print-errorlogs
    # Tests wait a third of their time, so three fill two cores.
    python -m pytest -q -n 3 --dist loadfile --no-loadscope-reorder --ignore tests/system -m 'not slow'
    finish_slow_linters
}
