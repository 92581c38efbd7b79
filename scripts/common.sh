# shellcheck shell=bash
# What every script starts with. The scripts keep to Bash 3.2, which macOS ships.

set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd -P)

# Lets ccache, if it is installed, serve one clone's objects to another.
export CCACHE_BASEDIR=$root

say() { printf '%s\n' "$*" >&2; }

die() {
  say "${0##*/}: $*"
  exit 1
}

have() { command -v "$1" >/dev/null 2>&1; }

core_count() { nproc 2>/dev/null || getconf _NPROCESSORS_ONLN; }

# How many processes a build, a test run or a lint run may use.
job_count() { echo "${MILLRACE_JOBS:-$(core_count)}"; }

# The folder in MILLRACE_BUILD_DIR, by default build. A relative one is taken from the repository's root.
build_folder() {
  case ${MILLRACE_BUILD_DIR:-} in
    /*) echo "$MILLRACE_BUILD_DIR" ;;
    *) echo "$root/${MILLRACE_BUILD_DIR:-build}" ;;
  esac
}

# quietly COMMAND... shows the command's output only if it fails.
quietly() {
  local output status=0
  output=$("$@" 2>&1) || status=$?
  [ "$status" -eq 0 ] || say "$output"
  return "$status"
}

# stage NAME COMMAND... runs the command between a heading and a line with its duration.
stage() {
  local name=$1 start=$SECONDS
  shift
  say "== $name"
  "$@"
  say "== $name took $((SECONDS - start)) s"
}

# together FIRST SECOND runs two functions at once, so that each has the cores while the other waits. SECOND's output is
# held back until FIRST has ended. If FIRST fails, SECOND is stopped.
together() (
  output=$(mktemp)
  # With a process group of its own, it can be stopped with all that it has started.
  set -m
  "$2" </dev/null >"$output" 2>&1 &
  set +m
  second=$!
  trap 'kill -- "-$second" 2>/dev/null || true; rm -f "$output"' EXIT
  "$1"
  status=0
  wait "$second" || status=$?
  cat "$output"
  exit "$status"
)
