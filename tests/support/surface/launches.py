"""Lists the files, JSON keys and routes of the commands that start a trainer. Each start takes seconds."""

import json
import re
import shutil
import signal
from pathlib import Path

from tests.support.command import finish, record_of, start, steps_done, wait_until, write_lines
from tests.support.serving import serving
from tests.support.surface.calling import ONE_CORE, ONE_STEP, VENV, call_json, launch_json, succeed
from tests.support.surface.lines import files_in, keys, keys_in_file
from tests.support.surface.samples import SKIP_FAULTS, TOO_LONG, edited_copy, stand_in_gpus

EVAL_KEYS = ("data.bad_rows=skip", "data.limit_eval=99", "data.revision=null", "data.pin=null")
SCORING_KEYS = ("data.max_length=200", "data.columns.history=null", "compute.micro_batch_tokens=1024")


def default_name(path):
    """Returns an output's path within the working directory, less its time and its random part."""
    return re.sub(r"\d{8}-\d{6}-[0-9a-f]{4}", "DATE-TIME-RANDOM", str(Path(path).resolve().relative_to(Path.cwd())))


def policies(study):
    """Lists what an SFT run with LoRA writes, and a DPO run that starts from it."""
    common = ["data.eval=eval.jsonl", *ONE_STEP, *ONE_CORE]
    extras = ["lora.rank=2", "checkpoint.keep_best=true", "train.batch_rows=8", "--seeds", 1, "--out", "sft"]
    sft = launch_json("train", "sft", f"model.source={study / 'base'}", "data.train=train.jsonl", *common, *extras)
    yield from keys("train --seeds --json", sft)
    yield from files_in("train --seeds, with LoRA and keep_best", Path("sft"))
    yield from policy_keys("sft", Path("sft/seed-1"))
    succeed("export", "sft/seed-1", "--format", "peft", "--out", "peft")
    yield from files_in("export --format peft", Path("peft"))

    dpo = launch_json("train", "dpo", "model.source=sft/seed-1", "data.train=faulty.jsonl", *SKIP_FAULTS, *common)
    yield from keys("train --json", dpo)
    yield f"train, with no --out: `{default_name(dpo['run'])}`"
    yield from policy_keys("dpo", Path(dpo["run"]))


def policy_keys(kind, run):
    for name in ("metrics.jsonl", "eval.json", "eval_scores.jsonl", "model/scorewright.json", "local.json"):
        yield from keys_in_file(f"{kind}'s {name}", run / name)
    record = record_of(run)
    yield from keys(f"{kind}'s scorewright_run", {key: record[key] for key in ("metrics", "parent", "data")})


def stopped_run(study):
    """Lists the statuses and files of a run that is stopped, signed, resumed and stopped again."""
    run = Path("run")
    settings = [f"model.source={study / 'base'}", "data.train=train.jsonl", "data.eval=eval.jsonl", *ONE_STEP]
    yield from stop_midway(run, "train", "rm", *settings, "train.max_steps=100000", *ONE_CORE, "--out", run)
    succeed("keygen", "--out", "key")
    succeed("sign", run, "--key", "key")
    yield from stop_midway(run, "resume", run, "compute.micro_batch_tokens=1024", *VENV)
    yield from (line for line in files_in("resumed run", run) if "checkpoints/" not in line)
    attempts = [{key: attempt[key] for key in ("status", "changes")} for attempt in record_of(run)["legs"]]
    yield from keys("resumed run's legs", attempts)


def stop_midway(run, command, *arguments):
    before, process = steps_done(run), start(command, *arguments, "--json")
    try:
        wait_until(lambda: steps_done(run) > before, process)
        running = call_json("runs", run)
        succeed("stop", run)
    except BaseException:
        process.send_signal(signal.SIGINT)  # or it would train for hours
        raise
    stopped = json.loads(finish(process, expect=4).stdout)
    statuses = [{"status": each["status"]} for each in (*running, *call_json("runs", run))]
    return [*keys(f"{command} --json, stopped", stopped), *keys("runs --json", statuses)]


def failed_run(study):
    """Lists the keys of a failure and of a receipt's GPUs. CUDA cannot use the stand-ins, but they are recorded."""
    settings = [f"model.source={study / 'base'}", "data.train=train.jsonl", "data.eval=eval.jsonl", *ONE_STEP]
    process = start("train", "rm", *settings, "--gpus", 1, *VENV, "--out", "run", "--json", env=stand_in_gpus())
    yield from keys("train --json, failed", json.loads(process.communicate(timeout=300)[0]))
    yield from keys("legs[].nodes[].declared", record_of(Path("run"))["legs"][0]["nodes"][0]["declared"])


def replay(study):
    """Lists the keys of each verdict of `replay`."""

    def move_to_other_hardware(predicate):
        (attempt,) = predicate["scorewright_run"]["legs"]
        attempt["nodes"][0]["host"]["cpu"] = attempt["source"]["version"] = "other"

    def falsify_loss(predicate):
        predicate["scorewright_run"]["metrics"]["loss"] = 99.0

    identical = study / "run"
    close = edited_copy(identical, "close", move_to_other_hardware)
    different = edited_copy(close, "different", falsify_loss)
    for run, code in ((identical, 0), (close, 0), (different, 1)):
        yield from keys("replay --json", launch_json("replay", run, *VENV, expect=code))


def tokens(study):
    """Lists the keys that `check` has once it tokenizes."""
    settings = [f"model.source={study / 'base'}", "data.eval=eval.jsonl", *SKIP_FAULTS]
    return keys("check --json, with a model", launch_json("check", "faulty.jsonl", *settings, *VENV))


def scoring(study):
    """Lists what `eval`, `score` and `best-of-n` write, with some rows that cannot be scored."""
    run = study / "run"
    ensemble = [run, shutil.copytree(run / "model", Path("twin")), "--ensemble", "mean", *SCORING_KEYS, *ONE_CORE]
    evaluation = launch_json("eval", *ensemble, "--data", "faulty.jsonl", *EVAL_KEYS, "loss.safety_labels=graded")
    yield from keys("eval --json", evaluation)
    yield f"eval, with no --report: `{default_name(evaluation['report'])}`"

    lists = [{"prompt": "Safe?", "responses": ["Yes.", "No.", last]} for last in ("Cut it.", TOO_LONG)]
    singles = [{"prompt": "Safe?", "response": text, "score": 1} for text in ("Yes.", TOO_LONG)]
    for name, rows in (("lists.jsonl", lists), ("more.jsonl", lists), ("singles.jsonl", singles)):
        write_lines(Path(name), rows)
    files = ["--data", "lists.jsonl", "--data", "singles.jsonl", "--out", "scores.jsonl"]
    yield from keys("score --json", launch_json("score", *ensemble, *files))
    yield from keys_in_file("score's rows", Path("scores.jsonl"))

    Path("picks").mkdir()
    plain = ["best-of-n", run, *SCORING_KEYS, "--data", "lists.jsonl", *ONE_CORE]
    judges = ["--cost", run, "--max-cost=-1e9", "--gold", run, "--data", "more.jsonl", "--out", "picks/picks.jsonl"]
    yield from keys("best-of-n --json", launch_json(*plain), launch_json(*plain, *judges))
    yield from files_in("best-of-n", Path("picks"))
    yield from keys_in_file("best-of-n's rows", Path("picks/picks.jsonl"))
    yield from keys_in_file("best-of-n's curve", Path("picks/picks.curve.json"))


def routes(study):
    """Lists the status and the keys of the server's reply to each form of request."""
    row, bearer = {"prompt": "Safe?", "response": "Yes."}, {"Authorization": "Bearer trial"}
    rows = [row, {"prompt": "Safe?", "responses": ["Yes.", "No."]}]
    requests = [("/v1/score", body) for body in (*rows, {"rows": rows}, {"prompt": "Safe?"})]
    requests += [("/get_reward", body) for body in ({"query": ["Yes."]}, {"prompts": ["Safe?"], "responses": ["No."]})]
    with serving(study / "run", *ONE_CORE, env={"SCOREWRIGHT_TOKEN": "trial"}) as client:
        replies = {
            f"POST {route} with {' and '.join(body)}": client.post(route, json=body, headers=bearer)
            for route, body in requests
        }
        replies["POST /v1/score with no token"] = client.post("/v1/score", json=row)
        replies["POST /v1/score with no JSON"] = client.post("/v1/score", content="{", headers=bearer)
        too_many = {"rows": [row] * 100_000}
        replies["POST /v1/score with too many rows"] = client.post("/v1/score", json=too_many, headers=bearer)
        replies["GET /health"] = client.get("/health")
    for title, reply in replies.items():
        yield from keys(f"{title}, {reply.status_code}", reply.json())


SECTIONS = (policies, stopped_run, failed_run, replay, tokens, scoring, routes)
