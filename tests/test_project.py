"""The files around the code: workflows, Dockerfile, Compose and docs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from harness.host.paths import PINS
from tests.support.command import ROOT

WORKFLOWS = sorted(ROOT.glob(".github/workflows/*.yml"))


@pytest.mark.parametrize(
    "check",
    [
        ["check-jsonschema", "--builtin-schema", "vendor.github-workflows", *WORKFLOWS],
        ["check-jsonschema", "--builtin-schema", "vendor.compose-spec", "docker-compose.yml"],
        ["zizmor", "--offline", "--strict-collection", *WORKFLOWS],
        ["hadolint", "Dockerfile"],
    ],
    ids=["workflow schema", "compose schema", "zizmor", "hadolint"],
)
def test_the_linters_pass(check):
    done = subprocess.run(
        [Path(sys.executable).with_name(check[0]), *check[1:]], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_actions_are_pinned_by_commit_and_call_targets_that_exist():
    text = "".join(path.read_text() for path in WORKFLOWS)
    actions, targets = re.findall(r"uses: (\S+)", text), set(re.findall(r"run: make ([a-z0-9-]+)", text))
    assert actions and all(re.fullmatch(r"[\w/-]+@[0-9a-f]{40}", action) for action in actions)
    assert (
        {"lint", "test", "image", "test-gpu", "test-slow", "gpu-report"}
        <= targets
        <= set(re.findall(r"^([a-z0-9-]+):", (ROOT / "Makefile").read_text(), re.M))
    )


def test_compose_uses_the_pinned_base_and_gives_no_service_the_engine():
    text = (ROOT / "docker-compose.yml").read_text()
    services = yaml.safe_load(text)["services"]
    assert {each["build"]["args"]["BASE_IMAGE"] for each in services.values()} == {
        "${SCOREWRIGHT_BASE_IMAGE:-" + (PINS / "base-image").read_text().strip() + "}"
    }
    assert "docker.sock" not in text and "privileged" not in text
    assert [name for name, service in services.items() if "profiles" not in service] == ["train"]


def test_the_architecture_page_names_real_files_and_every_layer():
    text = (ROOT / "docs" / "architecture.md").read_text()
    paths = re.findall(r"`((?:core|harness|trainer|tests|docs)/[\w/.-]+)`", text)
    assert len(paths) > 40 and [path for path in paths if not (ROOT / path).exists()] == []
    for names, path in re.findall(r"((?:`\w+`(?: or )?)+)\s+in\s+`([\w/]+\.py)`", text):
        assert all(name in (ROOT / path).read_text() for name in re.findall(r"`(\w+)`", names)), (names, path)
    for package in ("core", "harness", "trainer"):
        table = text.partition(f"| `{package}/` |")[2].partition("\n\n")[0]
        assert all(f"`{path.parent.name}/`" in table for path in ROOT.glob(f"{package}/*/__init__.py"))


def test_every_page_that_is_named_exists():
    for path in [
        ROOT / "README.md",
        *ROOT.glob("docs/*.md"),
        *ROOT.glob("core/**/*.py"),
        *ROOT.glob("harness/**/*.py"),
        *ROOT.glob("trainer/**/*.py"),
    ]:
        # A link in a docstring is for the reference, whose own test follows it.
        start = "docs/" if path.suffix == ".py" else r"(?:docs/|\]\()"
        for page in re.findall(start + r"((?!docs/)[a-z/-]+\.md)", path.read_text()):
            assert (ROOT / "docs" / page).exists(), f"{path.name} names {page}"
