#!/usr/bin/env bash
# A GitHub-hosted runner has 14 GB of disk until its toolchains go, and the training stack takes 8.
set -euo pipefail
[ "${RUNNER_ENVIRONMENT:-}" = github-hosted ] || { echo "This is only for GitHub-hosted runners." >&2; exit 2; }
sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
