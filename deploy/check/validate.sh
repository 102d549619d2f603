#!/usr/bin/env bash
# Gives each deployment file to its validator, and then a broken copy, which the validator must refuse.
# It needs Compose (as `docker compose` or `docker-compose`), npx and kubernetes-validate, but no engine or cluster.
set -euo pipefail
cd "$(dirname "$0")/../.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

dockerfile() { npx --yes dockerfile-utils@0.16 lint "$1"; }
manifest() { kubernetes-validate --strict --kubernetes-version 1.30 "$1" && kubernetes-validate --strict "$1"; }
compose() {
  local command=(docker-compose)
  if docker compose version >/dev/null 2>&1; then command=(docker compose); fi
  "${command[@]}" --file "$1" --profile '*' config --quiet
}

check() { # VALIDATOR FILE SED_SCRIPT
  "$1" "$2"
  local broken=$scratch/${2##*/}
  sed "$3" "$2" >"$broken"
  if "$1" "$broken" >/dev/null 2>&1; then
    echo "FAILED: $2 is still accepted after $3" >&2
    exit 1
  fi
  echo "ok: $2"
}

check dockerfile Dockerfile 's/--start-period/--begin-period/'
check compose deploy/compose.yaml 's/shm_size/shm_bytes/'
check manifest deploy/kubernetes/deployment.yaml 's/startupProbe/startProbe/'
check manifest deploy/kubernetes/service.yaml 's/targetPort/toPort/'
check manifest deploy/kubernetes/scaling.yaml 's/maxReplicas/mostReplicas/'
