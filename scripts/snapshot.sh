#!/usr/bin/env bash
# Makes a bare repository of the working tree, so that a git URL has uncommitted changes too.
set -euo pipefail

repository=$(realpath "${1:?Usage: scripts/snapshot.sh NEW_REPOSITORY}")
cd "$(dirname "${BASH_SOURCE[0]}")/.."

snapshot() {
    git --git-dir "$repository" --work-tree . -c commit.gpgsign=false \
        -c user.name=pinframe -c user.email=pinframe@example.invalid "$@"
}
git init --quiet --bare --initial-branch main "$repository"
snapshot add .
snapshot commit --quiet --message Snapshot
