import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.browser import open_browser
from tests.support.command import lines_of, scorewright, start, steps_done, write_lines
from tests.support.data import STUDY, graded_rows
from tests.support.faults import SHARDED, STEPS_PER_EPOCH, experiment, kill_everything, wait_for_step
from tests.support.models import noise_image


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a run go to one worker, so that it is trained once. Others stay with their file."""
    for item in items:
        shared = [name for name in ("command", "study") if name in item.fixturenames]
        item.add_marker(pytest.mark.xdist_group(shared[0] if shared else item.path.stem))


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    with open_browser(tmp_path_factory.mktemp("browser")) as opened:
        yield opened


@pytest.fixture(scope="session")
def command(models, tmp_path_factory):
    return experiment(tmp_path_factory.mktemp("experiment"))


@pytest.fixture(scope="session")
def unbroken(command, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken") / "run"
    scorewright(*command, "--out", run)
    return run


@pytest.fixture(scope="session")
def sharded(command, tmp_path_factory):
    """`unbroken`, under ZeRO-3."""
    run = tmp_path_factory.mktemp("sharded") / "run"
    scorewright(*command, SHARDED, "--out", run)
    return run


@pytest.fixture(scope="session")
def study(models, tmp_path_factory):
    """A folder with a base model, rows with images beside them, a key, and `run`: a signed CM in fp32."""
    folder = tmp_path_factory.mktemp("study")
    shutil.copytree(models("llava"), folder / "base")
    (folder / "pictures").mkdir()
    for name, count, seed in (("train", 24, 0), ("eval", 40, 1)):
        rows = [
            row | {"category": "<b>odd</b>" if index % 2 else "even"}
            for index, row in enumerate(graded_rows(count, seed))
        ]
        for index in range(0, count, 2):
            rows[index]["image"] = f"pictures/{name}-{index}.png"
            noise_image(40, 30, 100 * seed + index).save(folder / rows[index]["image"])
        write_lines(folder / f"{name}.jsonl", rows)
    scorewright("keygen", "--out", "key", cwd=folder)
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": folder}
    flags = ("--out", "run", "--sign-key", "key", "--wandb", "trial")
    scorewright("train", "cm", *STUDY, *flags, cwd=folder, env=offline)
    return folder


@pytest.fixture(scope="session")
def killed(command, tmp_path_factory):
    """Killed with -9, all of it at once, in the middle of epoch 2."""
    run = tmp_path_factory.mktemp("killed") / "run"
    process = start(*command, "--out", run)
    wait_for_step(run, STEPS_PER_EPOCH + 5, process)
    kill_everything(run, process)
    assert STEPS_PER_EPOCH < steps_done(run) < 2 * STEPS_PER_EPOCH
    return run


@pytest.fixture
def moved(killed, tmp_path):
    return shutil.copytree(killed, tmp_path / "moved")


@pytest.fixture
def copy(study, tmp_path, monkeypatch):
    """A copy of `study`, which is the working directory."""
    folder = shutil.copytree(study, tmp_path / "copy", ignore=shutil.ignore_patterns("wandb", ".*"))
    (folder / "run" / "local.json").write_text(
        (study / "run" / "local.json").read_text().replace(str(study), str(folder))
    )
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture(scope="session")
def held_out(study):
    """Each row as `score` takes it, with the scores that training gave it."""
    pairs = zip(lines_of(study / "eval.jsonl"), lines_of(study / "run" / "eval_scores.jsonl"), strict=True)
    return [
        (
            {"prompt": row["question"], "responses": [row["response_1"], row["response_2"]], "image": row.get("image")},
            found["scores"],
        )
        for row, found in pairs
    ]


@pytest.fixture(scope="session")
def opposite(study):
    """Someone else's model, in Safe RLHF-V's layout, whose every score is -2 times ours."""
    scorewright("export", "run", "--format", "safe-rlhf-v", "--out", "opposite", cwd=study)
    weights = load_file(study / "opposite" / "model.safetensors")
    weights["score_head.weight"] = -2 * weights["score_head.weight"]
    save_file(
        {name: each.clone() for name, each in weights.items()},
        study / "opposite" / "model.safetensors",
        {"format": "pt"},
    )
    (study / "opposite" / "scorewright.json").unlink()
    return "opposite"
