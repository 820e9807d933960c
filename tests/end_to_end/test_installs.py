"""Scorewright installed away from its checkout, with nothing of the training stack."""

import shutil
import subprocess
import sys

import pytest
from uv import find_uv_bin

from harness.host.source import digest_of, source_files
from tests.support.command import ROOT, USERS_ENVIRONMENT, environment, evaluation_of, record_of, scorewright

pytestmark = pytest.mark.slow


def uv(*arguments):
    subprocess.run([find_uv_bin(), "--quiet", *arguments], env=environment({"PYTHONPATH": None}), check=True)


@pytest.mark.parametrize(("origin", "version"), [("wheel", "3.12"), ("git", "3.11")])
def test_it_trains_when_installed(tmp_path, origin, version):
    python = USERS_ENVIRONMENT.get(f"PYTHON{version.replace('.', '')}") or shutil.which(f"python{version}")
    python = sys.executable if sys.version.startswith(version) else python
    if python is None or subprocess.run([python, "-V"], capture_output=True).returncode:
        pytest.skip(f"needs Python {version}; PYTHON{version.replace('.', '')} names one")
    if origin == "wheel":
        uv("build", "--out-dir", tmp_path, ROOT)
    package = next(tmp_path.glob("*.whl")) if origin == "wheel" else f"git+file://{ROOT}"
    uv("venv", "--python", python, tmp_path / "env")
    uv("pip", "install", "--python", tmp_path / "env" / "bin" / "python", package)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    assert not any((site / name).exists() for name in ("torch", "pins", "recipes", "tests"))

    try:
        options = {"cwd": tmp_path, "env": {"PYTHONPATH": None, "SCOREWRIGHT_CACHE": tmp_path / "cache"}}
        scorewright("train", "rm", "--out", "run", command=[tmp_path / "env" / "bin" / "scorewright"], **options)
    finally:
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    assert evaluation_of(tmp_path / "run")["accuracy"] >= 0.95
    (attempt,) = record_of(tmp_path / "run")["legs"]
    assert attempt["nodes"][0]["runtime"]["python"].startswith(version)
    assert (
        attempt["source"]["sha256"] == digest_of(source_files())
        if origin == "wheel"
        else attempt["source"]["git_commit"]
    )
