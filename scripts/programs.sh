# shellcheck shell=sh
# The programs that tests need and pip cannot install. Sourced after environment.sh.
# Each one that is provided is named in CLOVER_TEST_PROGRAMS, so its tests fail, and do not skip, without it.

programs="${root:?}/.venv-programs"

promise() {
    CLOVER_TEST_PROGRAMS="${CLOVER_TEST_PROGRAMS-} $1"
    export CLOVER_TEST_PROGRAMS
}

# use_chromium: installs Debian's if there is none and this is root. Otherwise the page's tests skip.
use_chromium() {
    if ! { command -v chromium || command -v google-chrome; } >/dev/null; then
        debian_install chromium || return 0
    fi
    promise chromium
}

# use_webkit: likewise, for Safari's engine and the virtual screen that it needs.
use_webkit() {
    { command -v WebKitWebDriver && command -v xvfb-run; } >/dev/null ||
        debian_install webkit2gtk-driver xvfb xauth || return 0
    promise WebKitWebDriver
}

# use_haproxy: likewise.
use_haproxy() {
    PATH="$PATH:/usr/sbin"
    command -v haproxy >/dev/null || debian_install haproxy || return 0
    promise haproxy
}

debian_install() {
    [ "$(id -u)" = 0 ] && [ -f /etc/debian_version ] || return
    { apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@"; } >&2 ||
        fail "$1 could not be installed; see above."
}

# use_node: put Node 26 or later on PATH, from conda-forge if need be. Fails if there is no way to.
use_node() {
    PATH="$programs/node/bin:$PATH"
    node -e 'process.exit(parseInt(process.versions.node) < 26 ? 1 : 0)' 2>/dev/null && return
    command -v micromamba >/dev/null || return 1
    rm -rf "$programs/node"
    micromamba create --quiet --yes --prefix "$programs/node" --channel conda-forge 'nodejs=26' >&2 ||
        fail "Node could not be installed; see above."
    hash -r
}

# use_agent NAME: put the version of that agent that docs/agents.md names on PATH.
use_agent() {
    case $1 in
    pi) package=@earendil-works/pi-coding-agent@1.11.0 ;;
    opencode) package=opencode-ai@1.19.5 ;;
    codex) package=@openai/codex@0.177.4 ;;
    hermes) package=hermes-agent==0.19.0 ;;
    openclaw) package=openclaw@2026.9.6 ;;
    *) fail "'$1' is not one of pi, opencode, codex, hermes and openclaw." ;;
    esac
    folder="$programs/$1"
    if [ "$(cat "$folder/installed" 2>/dev/null)" != "$folder $package" ]; then
        echo "Installing $package in $folder; later runs skip this." >&2
        install_agent "$1" >&2 </dev/null || fail "$package could not be installed; see above."
        echo "$folder $package" >"$folder/installed"
    fi
    PATH="$folder/commands:$PATH"
    promise "$1"
}

# No package's install script is run. opencode's would only link the binary for this platform.
# The date holds an agent's dependencies still: their newest versions may need ones that a registry's mirror lacks.
install_agent() {
    rm -rf "$folder" && mkdir -p "$folder/commands" || return
    if [ "$1" = hermes ]; then
        "$(find_python ensurepip)" -m venv "$folder/venv" && "$folder/venv/bin/pip" install --quiet "$package" || return
        entry="$folder/venv/bin/hermes"
    else
        npm install --prefix "$folder" --ignore-scripts --no-audit --no-fund --before 2026-12-26 "$package" || return
        entry="$folder/node_modules/.bin/$1"
        [ "$1" != opencode ] ||
            entry="$folder/node_modules/opencode-$(node -p 'process.platform + "-" + process.arch')/bin/opencode"
    fi
    ln -s "$entry" "$folder/commands/$1"
}
