import pytest

from core.stored.run_folder import RunFolder
from harness.runtimes.launch import Launch


@pytest.fixture(scope="session")
def probe(compile_c):
    return compile_c("probe.c", "probe", "-static")


@pytest.fixture
def awkward(tmp_path):
    (folder := tmp_path / "a b:c,d\"e'$(f)").mkdir()
    return folder


@pytest.fixture
def launch(awkward):
    (awkward / "run" / "staged").mkdir(parents=True)
    (awkward / "blob").write_text("weights")
    (awkward / "run" / "link").symlink_to("../blob")

    def make(*uuids, **options):
        inputs = {"model/weights": awkward / "run" / "link", "data": awkward / "run" / "staged"}
        return Launch("train", RunFolder(awkward / "run"), inputs, list(uuids), **options)

    return make
