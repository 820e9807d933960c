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
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
TEXT_SUFFIXES = (".py", ".yaml", ".yml", ".md", ".html", ".sh")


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


def test_the_developers_pages_name_real_files_and_every_layer():
    text = (ROOT / "docs" / "architecture.md").read_text() + (ROOT / "DEVELOPERS.md").read_text()
    paths = re.findall(r"`((?:core|harness|trainer|tests|docs)/[\w/.-]+)`", text)
    assert len(paths) > 30 and [path for path in paths if not (ROOT / path).exists()] == []
    for names, path in re.findall(r"((?:`\w+`(?: or )?)+)\s+in\s+`([\w/]+\.py)`", text):
        assert all(name in (ROOT / path).read_text() for name in re.findall(r"`(\w+)`", names)), (names, path)
    for package in ("core", "harness", "trainer"):
        row = text.partition(f"| `{package}` |")[2].partition("\n")[0]
        assert set(re.findall(r"`(\w+)/`", row)) == {each.parent.name for each in ROOT.glob(f"{package}/*/__init__.py")}


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def resolves(target, page):
    """Whether a link's target is a file, and its anchor is one that GitHub makes of a heading there."""
    name, _, anchor = target.partition("#")
    path = page.parent / name if name else page
    if not path.exists() or not anchor:
        return path.exists()
    headings = re.findall(r"^#+ (.*)", prose_of(path), re.MULTILINE)
    return anchor in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def links_of(page):
    return re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose_of(page))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert [target for target in links_of(page) if not resolves(target, page)] == []


def test_a_broken_link_would_be_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text('## What "safe" is\n```\n# comment\n```\n[a](#what-safe-is) [b](page.md#comment) [c](gone.md)')
    assert [resolves(target, page) for target in links_of(page)] == [True, False, False]


def test_the_readme_links_to_every_page():
    linked = {ROOT / target for target in links_of(ROOT / "README.md")}
    assert set(ROOT.glob("docs/**/*.md")) <= linked


def test_every_page_that_the_code_names_exists():
    folders = ("core", "harness", "trainer", "benchmarks", "recipes", "scripts", ".github")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in TEXT_SUFFIXES]
    files += [ROOT / name for name in ("Makefile", "Dockerfile", "docker-compose.yml", "pyproject.toml")]
    named = {target for path in files for target in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", path.read_text())}
    assert named and [target for target in named if not resolves(target, ROOT / "README.md")] == []
