"""Every `scorewright` command in the README and the docs parses, and those that need no GPU or download also run."""

import re
import shlex
import shutil
from itertools import groupby, pairwise
from pathlib import Path

import pytest

from core.base.errors import BadInput
from core.recipe.loading import load_recipe
from harness.cli.keys import keys_of
from harness.host.paths import RECIPES
from tests.support.calling import command_tree
from tests.support.command import RELEASED, ROOT, lines_of, scorewright, write_lines
from tests.support.saving import save

CANNOT_RUN = re.compile(
    r"^(serve|doctor|gpus|image)\b"  # each has tests of its own
    r"|apptainer|--gpus 8|llava-1\.5-7b.*(--rehearse|--gpus)|--source \.\./"  # these need what a test host may lack
    r"|^(logs|stop|resume) "  # these need a live or a stopped run
)
NOT_RUN = ("tutorial.md", "layouts.md", "results.md")
"""test_pipeline.py runs the tutorial. The others' commands are for public data sets."""
STAND_INS = {
    r"--recipe (llava-1\.5-7b|smollm2-135m)": "--recipe mine.yaml",
    r" (--gpus 2|--wait|--detach)": "",
    r"(?<=^train dpo model\.source=)RUN\S*": "transformers-5/checkpoints/step-4",
    r"(?<=^archive restore parts/ --out )\S+": "restored",
    r"(?<=^verify RUN --key )\S+": "signer.key.pub",
    r"step-(400|5000)": "step-16",
    r"\b(CM_RUN|CM|runs/cm)\b": "sweep/lr-2e-2",
    r"\b(RUN|RM|DIR|runs/rm)\b": "lora",
    r"\bPOLICY\b|/models/base|my-model/": "base",
    r"(?<=--out )responses": "written",
    r"runs/grpo": "ppo/checkpoints/step-3",
}
"""What takes the place of a page's placeholders and large models, among the runs of tests/stored."""
RECIPE = """
model.source: base
data: {train: pairs.jsonl, eval: held-out.jsonl}
train: {max_steps: 2, batch_rows: 4, precision: fp32}
compute: {gpus: 0, cpu_ranks: 1}
kinds: {"grpo, ppo": {generation.max_new_tokens: 4}}
"""


def commands_in(text):
    """Yields the arguments of each command in the shell blocks, but for synopses."""
    for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL):
        for line in re.findall(r"^(?:\w+=\S+ )*(scorewright .*)", block.replace("\\\n", " "), re.MULTILINE):
            words = shlex.split(line, comments=True)
            for _, group in groupby(words, lambda word: word in ("&&", "|", ">")):
                if (command := list(group))[0] == "scorewright" and "[KEY=VALUE]..." not in command:
                    yield command[1:]


PAGES = {
    path.name: commands
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if (commands := list(commands_in(path.read_text())))
}


def parse(words):
    """Raises unless the real command line and recipe keys accept these arguments."""
    command, rest = command_tree(), list(words)
    while hasattr(command, "commands"):
        command = command.commands[rest.pop(0)]
    command.make_context(words[0], rest)
    settings = [word for word in words if re.match(r"\w+\.[\w.]+=", word)]
    if words[0] in ("train", "plan"):
        varied = [value for flag, value in pairwise(words) if flag == "--vary"]
        settings = [each.partition(",")[0] if each in varied else each for each in settings]
    for key in (each.partition("=")[0] for each in settings):
        assert key.startswith((*keys_of(words[0]), "reward.model", "cost.model")), key
    recipe = next((value for flag, value in pairwise(words) if flag == "--recipe" and "." not in value[-5:]), "tiny")
    load_recipe(recipe, ["data.train=rows.jsonl", *settings], RECIPES)


@pytest.mark.parametrize("page", PAGES)
def test_each_command_parses(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for words in PAGES[page]:
        for layout in re.findall(r"data\.layout=(\S+\.yaml)", " ".join(words)):
            Path(layout).write_text("extends: plain")
        parse(words)


def test_a_wrong_command_would_be_found():
    assert sum(map(len, PAGES.values())) > 70
    text = "```sh\nA=1 scorewright runs && scorewright eval 'a b' \\\n  --data c > d  # e\n```"
    assert list(commands_in(text)) == [["runs"], ["eval", "a b", "--data", "c"]]
    for wrong, error in (
        ("trian rm", "trian"),
        ("train rm --gpu 1", "--gpu"),
        ("archive pack", "(?i)missing"),
        ("train rm train.lr=1", "train.lr"),
        ("replay RUN train.epochs=1", "train.epochs"),
    ):
        with pytest.raises(Exception, match=error):
            parse(wrong.split())
    for wrong in ("train rm train.epochs=none", "train rm --recipe smollm3"):
        with pytest.raises(BadInput):
            parse(wrong.split())


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """The stored runs, with a file for each name that the pages use."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "lab"))
    Path("lab.key.pub").rename("signer.key.pub")
    Path("mine.yaml").write_text(RECIPE)
    shutil.copy("lora/receipt.json", ".")
    pairs, held_out = lines_of(Path("pairs.jsonl")), lines_of(Path("held-out.jsonl"))
    for name, rows in {"pairs.csv": pairs, "train.csv": pairs, "test.csv": held_out, "test.jsonl": held_out}.items():
        save(Path(name), rows)
    answered = [{"prompt": row["prompt"], "responses": [row["chosen"], row["rejected"]]} for row in held_out]
    for name in ("generations.jsonl", "candidates.jsonl", "responses.jsonl"):
        write_lines(Path(name), answered)


def runnable(page):
    for line in (shlex.join(words) for words in PAGES[page]):
        if page not in NOT_RUN and not CANNOT_RUN.search(line):
            for pattern, stand_in in STAND_INS.items():
                line = re.sub(pattern, stand_in, line)
            yield shlex.split(line)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if any(runnable(page))])
def test_a_pages_commands_run_in_order(page, lab):
    for words in runnable(page):
        is_new_run = words[0] == "train" and "receipt.json" not in words
        scorewright(*words, *["train.max_steps=2", "train.precision=fp32", "--cpu-ranks", "1"] * is_new_run)
