"""Saving and loading a Docker image, and running the one that SCOREWRIGHT_IMAGE names."""

import io
import tarfile

import pytest

from core.base.errors import NoResources
from harness.host.paths import DEFAULT_STACK
from harness.host.source import stage_source
from harness.report.terminal import PlainReporter
from harness.runtimes.docker.image import find_image, load_archive
from harness.runtimes.registry import open_runtime
from tests.support.command import USERS_ENVIRONMENT
from tests.support.engines import hosts_engine, image_of, report_of
from tests.support.errors import refused

UNTAGGED = ("manifest.json", '[{"RepoTags": null}]')


@pytest.mark.slow
def test_a_saved_image_loads_with_no_tag_and_runs_the_installed_source(probe, launch, tmp_path, monkeypatch):
    client, job, source = hosts_engine(), launch(), stage_source(tmp_path / "source")
    monkeypatch.setenv("DOCKER_HOST", USERS_ENVIRONMENT.get("DOCKER_HOST", ""))

    def opened(image, choice="docker"):
        monkeypatch.setenv("SCOREWRIGHT_IMAGE", image)
        return open_runtime(choice, False, DEFAULT_STACK, None, source, PlainReporter())[0]

    with image_of(client, probe) as tag:
        runtime, image_id = opened(tag), client.images.get(tag).id
        runtime.save_image(tmp_path / "image.tar")
        assert runtime.image_bytes() == probe.stat().st_size
        (tmp_path / "tagged.tar").write_bytes(b"".join(client.api.get_image(tag)))
    with refused("tagged_archive"):
        runtime.load_image(tmp_path / "tagged.tar")
    with refused("no_such_image", image_id, kind=NoResources):
        opened(image_id, "auto")
    assert runtime.load_image(tmp_path / "image.tar") == {"SCOREWRIGHT_IMAGE": image_id}
    try:
        runtime = opened(image_id)
        assert not find_image(client, image_id).tags and runtime.describe()["base_image"] is None
        with runtime.start(job) as wait:
            assert wait(120) == 7
    finally:
        client.images.remove(image_id, force=True)
    assert [report_of(job)[f"{mode} /opt/scorewright/Dockerfile"] for mode in "ra"] == ["yes", "no"]
    assert opened(str(tmp_path / "image.sif"), "auto").name == "venv"


@pytest.mark.parametrize(
    ("files", "cause", "places"),
    [
        ([("./manifest.json", '[{"repotags": ["a:b"], "RepoTags": null}]')], "tagged_archive", []),
        ([("manifest.json", '[{"RepoTags": ["a:b"]}]'), UNTAGGED], "tagged_archive", []),
        ([UNTAGGED, ("repositories", '{"a": {"b": "0"}}')], "tagged_archive", []),
        (
            [UNTAGGED, ("index.json", '{"manifests": [{"annotations": {"io.containerd.image.name": "a"}}]}')],
            "tagged_archive",
            [],
        ),
        ([("manifest.json", "[{}, {}]")], "not_one_image", ["2 images"]),
        ([("other", "")], "not_one_image", ["0 images"]),
        ([("manifest.json", "{")], "not_an_image_archive", []),
    ],
)
def test_an_archive_that_is_not_one_untagged_image_never_reaches_the_engine(tmp_path, files, cause, places):
    with tarfile.open(tmp_path / "image.tar", "w") as archive:
        for name, text in files:
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    with refused(cause, "image.tar", *places):
        load_archive(None, tmp_path / "image.tar")
