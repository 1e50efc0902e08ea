# Sourced by the other scripts: the cache directory, and the functions that install tools into it.

repository=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache_directory=${XDG_CACHE_HOME:-$HOME/.cache}/retort
venv_directory=$cache_directory/venv
export RETORT_KERNEL_CACHE=${RETORT_KERNEL_CACHE:-$cache_directory/kernels}

# Exports NVCC for build.rs, unless it is already set. NVCC=none builds for the CPU only.
set_up_cuda() {
    if [[ -z ${NVCC:-} ]]; then
        NVCC=none
        if [[ $(uname -s) == Linux ]]; then
            NVCC=$(python3 "$repository/scripts/install_cuda.py" "$cache_directory") || return
        fi
    fi
    export NVCC
}

# Installs a dependency group of pyproject.toml into venv_directory.
install_python_group() {
    # The stamp is written last, so an interrupted installation is repeated.
    local stamp=$venv_directory/installed-$1.toml python=$venv_directory/bin/python
    if cmp -s "$repository/pyproject.toml" "$stamp" && [[ -x $python ]]; then return; fi
    echo "installing the Python group $1 into $venv_directory" >&2
    python3 -m venv "$venv_directory" >&2 &&
        "$python" -m pip install --quiet "pip>=25.1" >&2 &&
        "$python" -m pip install --quiet --group "$repository/pyproject.toml:$1" >&2 &&
        cp "$repository/pyproject.toml" "$stamp"
}

passed_count=0
failed_count=0
failed_checks=()

# run_check NAME COMMAND...: counts the tests that COMMAND reports, or else COMMAND itself as one.
run_check() {
    local name=$1 log status=0 passed failed
    shift
    echo "== $name"
    log=$(mktemp)
    (set -o pipefail && "$@" 2>&1 | tee "$log") || status=$?
    # A closing line of its own is a total; cargo prints a line for each test binary.
    read -r passed failed < <(awk '
        /^test result: / { passed += $4; failed += $6 }
        /^[0-9]+ passed, [0-9]+ failed/ { passed = $1; failed = $3 }
        END { print passed + 0, failed + 0 }' "$log")
    rm "$log"
    if ((status != 0)); then
        failed_checks+=("$name")
        failed=$((failed > 0 ? failed : 1))
    elif ((passed == 0)); then
        passed=1
    fi
    passed_count=$((passed_count + passed))
    failed_count=$((failed_count + failed))
}

# Prints the totals of run_check, and fails if any check did.
report_checks() {
    if ((${#failed_checks[@]} > 0)); then printf 'FAILED: %s\n' "${failed_checks[@]}"; fi
    echo "$passed_count passed, $failed_count failed"
    ((failed_count == 0))
}
