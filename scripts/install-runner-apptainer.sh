#!/usr/bin/env bash
# Installs conda-forge's Apptainer on a GitHub runner, and lets it create user namespaces, which Ubuntu restricts.
set -euo pipefail
"$CONDA/bin/conda" create --yes --quiet --prefix "$RUNNER_TEMP/apptainer" --override-channels --channel conda-forge \
    apptainer=1.4.5
echo "$RUNNER_TEMP/apptainer/bin" >>"$GITHUB_PATH"
sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
