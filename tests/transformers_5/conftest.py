"""These tests run in .venv-5, which has the transformers-5 stack. `make test` runs them after the others."""

import pytest
import torch

from tests.transformers_5.small_models import build_model

torch.set_num_threads(1)  # two workers share two cores, where waiting threads would spin


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def without_hub_kernels(monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "0")  # as the trainer is started


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """models(type) is the folder of a small random model of that type."""
    root = tmp_path_factory.mktemp("models")

    def folder_of(name):
        with torch.random.fork_rng(devices=[]):
            return root / name if (root / name).exists() else build_model(name, root / name)

    return folder_of
