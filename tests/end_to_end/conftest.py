import pytest

from tests.support.command import scorewright
from tests.support.faults import experiment


@pytest.fixture(scope="session")
def command(models, tmp_path_factory):
    return experiment(tmp_path_factory.mktemp("experiment"))


@pytest.fixture(scope="session")
def unbroken(command, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken") / "run"
    scorewright(*command, "--out", run)
    return run
