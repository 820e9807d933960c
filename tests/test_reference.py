"""docs/reference/ is what the code generates, describes everything, and names the keys that commands really print."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.reference.docstrings import Block, sources
from scripts.reference.pages import FOLDER, generate
from scripts.reference.sections import Section, block_text, undescribed
from tests.support.calling import VENV, call_json, launch_json
from tests.support.command import RELEASED, ROOT, lines_of, write_lines

BY_NAME = {
    *("dropped", "left_out", "categories", "percentiles", "differs", "assumed_kinds", "generation", "scorers"),
    *("gpu_bytes_by_count", "recompute_layers_by_count", "zero_stage_by_count"),
    *("at_peak", "tensor_bytes_by_rank", "by_phase"),
    *("metrics", "best_evaluation", "final_figures", "results", "recipe", "weights", "data"),
    *("unchecked", "not_compared", "parts", "files", "tensors"),
}
"""The objects whose keys are names, causes, recipe keys or metrics."""


def test_the_pages_are_current_and_describe_everything():
    files = generate()
    assert [each for text in files.values() for each in undescribed(text)] == []
    assert {path.name: path.read_text() for path in FOLDER.iterdir()} == files, "Run `make docs`."


def test_what_has_no_description_or_no_place_is_found():
    def block(file, owner, text=""):
        return Block(("page", "Section"), text, ROOT / file, owner)

    assert undescribed(Section("Page", children=[Section("Empty")]).markdown())
    assert undescribed(block_text(block("core/protocol/events.py", "StepDone"), []))
    missing = undescribed(block_text(block("core/recipe/schema.py", "Precision", "It is `bf16`."), []))
    assert [each.split()[-1] for each in missing] == ["fp32"]
    with pytest.raises(LookupError):
        Section("Page").add(block("core/kinds.py", None), "Text.")


def test_the_generator_imports_no_torch():
    script = "import sys, scripts.reference.pages as p; p.generate(); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_every_link_leads_to_a_heading():
    for page in FOLDER.glob("*.md"):
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (FOLDER / (name or page.name)).read_text(), re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}
            assert not anchor or anchor in anchors, (page.name, name, anchor)


def words_in_code(text):
    return {word for span in re.findall(r"`([\w.\[\]]+)`", text) for word in re.findall(r"\w+", span)}


def test_every_documented_json_key_is_in_the_source():
    names = set()
    for node in (node for text in sources().values() for node in ast.walk(ast.parse(text))):
        match node:
            case ast.Constant(str(name)) | ast.keyword(name) | ast.AnnAssign(target=ast.Name(name)):
                names.add(name)
    bullets = re.findall(r"^- .*(?:\n  .*)*", (FOLDER / "json.md").read_text(), re.MULTILINE)
    assert len(bullets) > 100
    assert {each for each in words_in_code("\n".join(bullets)) - names if not each.isdigit()} == set()


def keys_in(value, parent=None):
    if isinstance(value, list):
        for each in value:
            yield from keys_in(each)
    elif isinstance(value, dict) and parent not in BY_NAME:
        for key, each in value.items():
            yield key
            yield from keys_in(each, key)


def assert_documented(command, document):
    sections = dict(re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", (FOLDER / "json.md").read_text(), re.MULTILINE))
    named = words_in_code(sections[command] + sections["Cost models"]) | {"format_version"}
    assert document
    assert {key for key in keys_in(document) if not {key, key.removesuffix("_interval")} & named} == set()


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "stored"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        ("check", "pairs.jsonl data.eval=held-out.jsonl"),
        ("plan", "rm --recipe llava-1.5-7b --runtime venv"),
        ("plan", "ppo --recipe llava-1.5-7b --runtime venv --seeds 1,2"),
        ("runs", "."),
        ("compare", "sweep ppo"),
        ("clean", "lora --yes"),
        ("verify", "lora"),
        ("diff", "sweep/lr-1e-2 sweep/lr-2e-2"),
        ("bundle", "lora --dry-run --without packages"),
        ("archive inspect", "lora"),
        ("archive inspect", "archive"),
        ("doctor", ""),
    ],
)
def test_every_printed_key_is_documented(command, arguments, stored):
    document = call_json(*command.split(), *arguments.split(), expect=(0, 1, 3))
    assert "error" not in document
    assert_documented(command, document)


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "check pairs.jsonl model.source=base",
        "plan rm model.source=base data.train=pairs.jsonl --cpu-ranks 1 --rehearse",
        "eval sweep/lr-2e-2 sweep/lr-2e-2/model --data held-out.jsonl",
        "eval base base --data prompts.jsonl reward.model=lora cost.model=sweep/lr-2e-2 generation.max_new_tokens=4",
        "generate base --data prompts.jsonl --out out.jsonl generation.max_new_tokens=4",
        "score sweep/lr-2e-2 --data lists.jsonl --out out.jsonl",
        "best-of-n lora --data lists.jsonl --out out.jsonl --cost sweep/lr-2e-2 --gold lora",
        "replay lora --steps 1",
    ],
)
def test_every_key_that_needs_a_model_is_documented(line, stored):
    rows = lines_of(Path("held-out.jsonl"))
    write_lines(Path("lists.jsonl"), [{"prompt": r["prompt"], "responses": [r["chosen"], r["rejected"]]} for r in rows])
    assert_documented(line.split()[0], launch_json(*line.split(), *VENV))
