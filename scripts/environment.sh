# Sourced by the scripts beside it. Makes or reuses a virtual environment with the project installed in it.
#   SHARDWISE_VENV  where the environment lives (default: .venv in the checkout)
#   PYTHON          the interpreter that makes it (default: the first Python 3.11 or later on PATH)

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${SHARDWISE_VENV:-$root/.venv}
[[ $venv == /* ]] || venv=$PWD/$venv

torch_version=2.13.0
torch_cpu_index=https://download.pytorch.org/whl/cpu

say() { echo "$*" >&2; }
fail() { say "error: $*"; exit 1; }

# check COMMAND...: runs it and goes on. report_failures then ends the script if any failed.
failed=""
check() {
    echo "== ${*#"$venv/bin/"}"
    "$@" || failed+=$'\n'"  ${*#"$venv/bin/"}"
}
report_failures() { [[ -z $failed ]] || { say "Failed:$failed"; exit 1; }; }

# Standard output is left to the command that the script goes on to run.
pip_install() { "$venv/bin/python" -m pip install --disable-pip-version-check "$@" >&2; }

find_python() {
    local candidate
    for candidate in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11 python}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    fail "shardwise needs Python 3.11 or later. Install it, or set PYTHON to its path."
}

make_venv() {
    "$venv/bin/python" -m pip --version >/dev/null 2>&1 && return
    local python
    python=$(find_python) || exit
    say "Making a virtual environment in $venv"
    "$python" -m venv "$@" "$venv" >&2 || fail "cannot make $venv. On Debian or Ubuntu, install python3-venv."
}

has_gpu() { [[ $(nvidia-smi -L 2>/dev/null) == *GPU\ 0* ]]; }

# On Linux, PyPI's torch brings several GB of CUDA libraries, so torch goes in first, by the name of its CPU build.
install_torch() {
    "$venv/bin/python" -c 'import importlib.metadata as m; m.version("torch")' 2>/dev/null && return
    say "Installing PyTorch $torch_version"
    if [[ $(uname -s) == Darwin ]] || has_gpu; then
        pip_install "torch==$torch_version" && return
    else
        pip_install --quiet "torch==$torch_version+cpu" 2>/dev/null && return
        # torch's own dependencies come with the project's, from the usual sources.
        pip_install --no-deps --index-url "$torch_cpu_index" "torch==$torch_version+cpu" && return
    fi
    fail "cannot install PyTorch. Install version 2.11 or later with '$venv/bin/python -m pip', then run this again."
}

# Changes when an install is due: the checkout moved, or the dependencies or the native sources changed.
fingerprint() {
    local sources=("$root"/pyproject.toml "$root"/setup.py "$root"/src/shardwise/kernels/csrc/{,*/}*.[ch])
    { echo "$root"; cat "${sources[@]}" || true; } 2>/dev/null | cksum
}

# set_up [EXTRA]: installs the project, editable, with that set of optional dependencies, and puts it on PATH.
set_up() {
    local extra=${1:-} stamp=$venv/.shardwise-installed
    make_venv
    if [[ $(cat "$stamp" 2>/dev/null) != "$(fingerprint) $extra"* ]]; then
        install_torch
        say "Installing shardwise and its dependencies"
        pip_install --quiet --editable "$root${extra:+[$extra]}" || fail "cannot install shardwise; pip says why above."
        echo "$(fingerprint) $extra" >"$stamp"
    fi
    export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
}
