import shutil
import subprocess
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.command import hermetic_settings
from tests.support.nvml import Nvml

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
collect_ignore = [] if version("transformers").startswith("5.") else ["transformers_5"]


@pytest.fixture(scope="session", autouse=True)
def hermetic(tmp_path_factory):
    """No test reaches a real GPU, engine or hub unless it says so."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in hermetic_settings(tmp_path_factory.mktemp("host")).items():
            patch.setenv(name, value)
        patch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("tmp")))
        for name in ("SCOREWRIGHT_TOKEN", "SCOREWRIGHT_KEY_PASSPHRASE", "SLURM_JOB_ID", "SCOREWRIGHT_BASE_IMAGE"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def without_deepspeed_ops():
    """It must come before any test imports DeepSpeed, which transformers does to save a model."""
    from trainer.runtime.deepspeed_import import disable_deepspeed_ops

    disable_deepspeed_ops("cpu")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """models(family) is the folder of a small random model of that family."""
    import torch

    from tests.support.models import build_model

    root = tmp_path_factory.mktemp("models")

    def folder_of(family):
        if not (root / family).exists():
            with torch.random.fork_rng(devices=[]):  # so that the first test to ask draws what any other would
                build_model(family, root / family)
        return root / family

    return folder_of


@pytest.fixture(scope="session")
def compile_c(tmp_path_factory):
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler, to build a stand-in for NVIDIA's software")

    def compiled(source, name, *flags):
        target = tmp_path_factory.mktemp("built") / name
        subprocess.run(["cc", Path(__file__).parent / "support" / source, "-o", target, *flags], check=True)
        return target

    return compiled


@pytest.fixture(scope="session")
def nvml_library(compile_c):
    return compile_c("nvml.c", "libnvidia-ml.so.1", "-shared", "-fPIC")


@pytest.fixture
def nvml(nvml_library, tmp_path):
    return Nvml(nvml_library, tmp_path / "nvml")


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the public preference data in ../shared/data")
    return folder


@pytest.fixture
def one_rank(models, tmp_path_factory):
    """A process has one default group at a time, so this one ends with the test."""
    import torch

    from trainer.runtime.ranks import Ranks

    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}.items():
            patch.setenv(name, value)
        patch.setattr("deepspeed.utils.groups._WORLD_GROUP", None)  # where DeepSpeed keeps the previous test's
        meeting = tmp_path_factory.mktemp("group") / "store"
        torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=0, world_size=1)
        yield Ranks(0, 1, torch.device("cpu"))
        torch.distributed.destroy_process_group()
