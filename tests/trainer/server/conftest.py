import pytest

from tests.support.serving import Gate, load_member


@pytest.fixture(scope="package")
def member(models, tmp_path_factory):
    return load_member(models("llava"), tmp_path_factory.mktemp("member") / "model")


@pytest.fixture(scope="package")
def other(models, tmp_path_factory):
    """A model with another chat template."""
    return load_member(models("llama"), tmp_path_factory.mktemp("other") / "model", seed=1)


@pytest.fixture
def gate(member, monkeypatch):
    gate = Gate(member, monkeypatch)
    yield gate
    gate.open()
