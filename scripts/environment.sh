# shellcheck shell=sh
# Sourced by the scripts beside it, once they have set $root to the checkout.

# use_environment NAME [EXTRA]: make .venv-NAME if it is missing or stale, and put it first on PATH.
use_environment() {
    venv="${root:?}/.venv-$1"
    package=".${2:+[$2]}"
    # The stamp is written last, so an install that was cut has none. An environment does not survive a move.
    stamp=$(echo "$root $package" && cksum <"$root/pyproject.toml")
    if [ ! -x "$venv/bin/python" ] || [ "$(cat "$venv/installed" 2>/dev/null)" != "$stamp" ]; then
        echo "Setting up $venv; later runs skip this." >&2
        (cd "$root" && install_environment) >&2 </dev/null || exit 1
        printf '%s\n' "$stamp" >"$venv/installed"
    fi
    PATH="$venv/bin:$PATH"
    export PATH
    # Nothing here is compiled at install, so without its bytecode every start would compile the dependencies.
    unset PYTHONDONTWRITEBYTECODE
}

install_environment() {
    rm -rf "$venv"
    if command -v uv >/dev/null 2>&1; then
        # uv downloads a Python if the machine has none that suits.
        case $(uname -s) in
        Darwin) fallback=cpython-3.12-macos-aarch64-none ;;
        *) fallback=3.12 ;;
        esac
        uv venv --quiet --python "$(find_python sys || echo "$fallback")" "$venv" &&
            uv pip install --python "$venv/bin/python" --editable "$package"
    else
        python=$(find_python ensurepip) ||
            fail "found no Python 3.11 or later with venv (on a Mac, an arm64 one). Install uv or Python, then run this again."
        "$python" -m venv "$venv" &&
            "$venv/bin/python" -m pip install --disable-pip-version-check --editable "$package"
    fi || fail "the install failed; see above. It needs the network and, on a Mac, Apple silicon with macOS 14 or later."
}

# find_python MODULE: print a Python that has MODULE and can run MLX, which has no build for Intel or Rosetta.
# The newest Python comes late, because compiled packages reach it late.
find_python() {
    for name in python3.13 python3.12 python3.11 python3.14 python3 python /opt/homebrew/bin/python3; do
        if "$name" -c "import platform, sys, $1
sys.exit(sys.version_info < (3, 11) or (sys.platform == 'darwin' and platform.machine() != 'arm64'))" 2>/dev/null; then
            command -v "$name"
            return
        fi
    done
    return 1
}

fail() {
    echo "clover-serve: error: $1" >&2
    exit 1
}
