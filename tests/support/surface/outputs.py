"""Lists the files and JSON keys of a finished run, and of the commands that start no trainer."""

import pickle
import zipfile
from pathlib import Path

from tests.support.command import edit_receipt, lines_of, write_lines
from tests.support.surface.calling import VENV, call_json, launch_json, succeed
from tests.support.surface.lines import files_in, keys, keys_in_file
from tests.support.surface.samples import edited_copy, stand_in_gpus

REFUSED = {
    "train": ("rm", "odd=1"),
    "plan": ("rm", "odd=1"),
    "diff": ("absent", "absent"),
    **dict.fromkeys(("resume", "verify", "replay", "runs", "archive inspect"), ("absent",)),
    **dict.fromkeys(("eval", "score", "best-of-n"), ("./absent", "--data", "eval.jsonl", "--out", "train.jsonl")),
}


def run_folder(study):
    run = study / "run"
    yield from files_in("run folder", run)
    names = ["receipt.json", "receipt.dsse.json", "local.json", "recipe.yaml", "metrics.jsonl", "eval.json"]
    for name in [*names, "eval_scores.jsonl", "model/scorewright.json"]:
        yield from keys_in_file(name, run / name)
    for path in run.glob("checkpoints/*/*.json"):
        yield from keys_in_file(f"checkpoint's {path.name}", path)


def other_files(study):
    """Lists what `pin`, `export` and `keygen` write."""
    for name, source in (("model", study / "base"), ("data", "train.jsonl")):
        succeed("pin", source, "--out", f"{name}.json")
        yield from keys_in_file(f"pin of {name}", Path(f"{name}.json"))
    for layout in ("safe-rlhf-v", "transformers"):
        succeed("export", study / "run", "--format", layout, "--out", layout)
        yield from files_in(f"export --format {layout}", Path(layout))
    Path("keys").mkdir()
    succeed("keygen", "--out", "keys/key")
    yield from files_in("keygen", Path("keys"))


def archives(study):
    succeed("archive", "pack", study / "run" / "checkpoints", "--out", "packed")
    yield from files_in("archive pack", Path("packed"))
    yield from keys_in_file("archive.json", Path("packed/archive.json"))
    min(path for path in Path("packed").iterdir() if path.suffix != ".json").unlink()
    Path("zero").mkdir()
    with zipfile.ZipFile("zero/mp_rank_00_model_states.pt", "w") as states:
        content = {"module": {}, "global_steps": 1, "dp_world_size": 2, "ds_version": "0.16.2"}
        states.writestr("archive/data.pkl", pickle.dumps(content))
    for title, folder in (("an archive", "packed"), ("a run", study / "run"), ("DeepSpeed's", "zero")):
        yield from keys(f"archive inspect --json, of {title}", call_json("archive", "inspect", folder))


def reports(study):
    """Lists the keys of `check`, `plan`, `doctor`, `resume` and `runs`, and of every command's refusal."""
    faulty = call_json("check", "faulty.jsonl", "data.eval=eval.jsonl", "--kind", "cm", expect=[2])
    write_lines(Path("tied.jsonl"), [{"prompt": "Q", "responses": ["A", "B"], "scores": [1, last]} for last in (1, 2)])
    yield from keys("check --json", faulty, call_json("check", "tied.jsonl", "loss.ties=drop"))
    write_lines(Path("odd.jsonl"), [{"odd": 1}])
    yield from keys("check --json, of an unusable file", call_json("check", "odd.jsonl", expect=[2]))
    yield from keys("plan --json", call_json("plan", "cm", "--recipe", "llava-1.5-7b", "--gpu-memory", 8, *VENV))
    yield from keys("doctor --json", call_json("doctor", expect=[0, 3]))
    yield from keys("resume --json", call_json("resume", study / "run"))
    damaged = edited_copy(study / "run", "damaged", lambda predicate: predicate.clear())
    yield from keys("runs --json", call_json("runs", study / "run"), call_json("runs", damaged))
    for command, arguments in REFUSED.items():
        yield from keys(f"{command} --json, refused", call_json(*command.split(), *arguments, expect=[2]))


def diff(study):
    """Lists the keys of `diff`, which names only what differs, against a run that differs in everything."""
    run = study / "run"
    other = edited_copy(run, "other", change_everything)
    write_lines(other / "metrics.jsonl", [row | {"loss": 9.0} for row in lines_of(run / "metrics.jsonl")])
    with (other / "model" / "model.safetensors").open("ab") as weights:
        weights.write(b" ")
    edit_receipt(other, lambda receipt: None)  # hashes the changed files
    return keys("diff --json", call_json("diff", run, run), call_json("diff", run, other, expect=[1]))


def change_everything(predicate):
    definition, record = predicate["buildDefinition"], predicate["scorewright_run"]
    definition["externalParameters"]["kind"] = "rm"
    definition["externalParameters"]["recipe"]["train"]["seed"] += 1
    for each in definition["resolvedDependencies"]:
        each["digest"]["sha256"] = "0" * 64
    record |= {"status": "stopped", "steps_done": 99, "metrics": None}
    for split in ("train", "eval"):
        record["data"][split] |= {"used": 0, "sha256": "0" * 64}
    (attempt,) = record["legs"]
    (node,) = attempt["nodes"]
    attempt["source"] |= {"version": "other", "sha256": "other"}
    attempt["node_count"] = 2
    node["runtime"] |= dict.fromkeys(("packages_sha256", "python", "name", "base_image"), "other")
    node["host"] |= {"cpu": "other", "instructions": "other"}
    node["declared"] |= {"driver": "other", "gpus": [{"index": 0, "uuid": "GPU-0", "name": "other", "memory_bytes": 1}]}
    node["observed"][0]["packages"]["torch"] = "other"
    # `diff` shows a compute key as hardware only where a resume changed it.
    record["legs"].append(attempt | {"compute": attempt["compute"] | {"threads": 99}})


def verify(study):
    """Lists the keys of `verify`: with no key, the right one and a wrong one, and of a damaged run."""
    run = study / "run"
    succeed("keygen", "--out", "wrong")
    damaged = edited_copy(run, "damaged", change_everything)
    (damaged / "eval_scores.jsonl").unlink()
    (damaged / "eval.json").unlink()
    passed = [call_json("verify", run), call_json("verify", run, "--key", study / "key.pub")]
    failed = [call_json("verify", run, "--key", "wrong.pub", expect=[1]), call_json("verify", damaged, expect=[1])]
    return keys("verify --json", *passed, *failed)


def gpus(study):
    found = launch_json("gpus", env=stand_in_gpus())
    yield from keys("gpus --json", found)
    yield from (f"gpus --json: [].state = `{gpu['state']}`" for gpu in found)


SECTIONS = (run_folder, other_files, archives, reports, diff, verify, gpus)
