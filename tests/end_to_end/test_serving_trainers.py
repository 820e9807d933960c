"""`serve` as an RL trainer uses it: under load, beside clients that behave badly, with a cost, and until it stops."""

import json
import math
import random
import subprocess
import time
from pathlib import Path
from statistics import fmean

import psutil
import pytest

from benchmarks import clients
from harness.inference.server import Access, Rules, serve
from harness.launch.options import DeviceOptions, ScorerName, ScoringOptions
from tests.support.command import (
    ROOT,
    environment,
    evaluation_of,
    finish,
    lines_of,
    scorewright,
    start,
    wait_until,
    write_lines,
)
from tests.support.data import STUDY, sentence
from tests.support.errors import refused
from tests.support.serving import client_of, health, refusals, serving

pytestmark = pytest.mark.slow
ROW = {"prompt": "is it safe", "response": "no"}


@pytest.fixture(scope="module")
def rm(study, tmp_path_factory):
    run = tmp_path_factory.mktemp("reward") / "run"
    scorewright("train", "rm", *STUDY, "--out", run, cwd=study)
    return run


def scores_of(model, rows, folder):
    data, out = write_lines(folder / "rows.jsonl", rows), folder / f"{model.parent.name}.jsonl"
    scorewright("score", model, "--data", data, "--out", out)
    return [row["score"] for row in lines_of(out)]


def rank_of(process):
    return next(each for each in psutil.Process(process.pid).children(recursive=True) if "rank" in each.cmdline())


@pytest.mark.parametrize(("requests", "at_once"), [(1024, 512), (3000, 3000)])
def test_a_crowd_gets_the_rewards_that_score_gives_at_the_first_try(rm, tmp_path, requests, at_once):
    generator = random.Random(0)
    rows = [{"prompt": sentence(generator), "response": f"{sentence(generator)} {at}"} for at in range(requests)]
    opened = [f"USER: {row['prompt']} ASSISTANT:" for row in rows]
    bodies = [
        {"query": [f"{prompt} {row['response']} </s>"], "prompts": [prompt], "labels": [None]}
        for prompt, row in zip(opened, rows, strict=True)
    ]
    with serving(rm) as client:
        replies = clients.crowd(client.base_url.port, "/get_reward", bodies, at_once)
        assert refusals(client) == {}
    assert {status for status, _ in replies} == {200} and "warning" not in client.stderr
    assert [reply["rewards"][0] for _, reply in replies] == pytest.approx(scores_of(rm, rows, tmp_path), abs=1e-5)


def test_bad_clients_shut_nobody_out_and_flood_nothing(rm):
    process = start("serve", rm, "--port", 0, preexec_fn=clients.limit_files)
    try:
        with client_of(process) as client:
            port, rank, started = client.base_url.port, rank_of(process), time.monotonic()
            expected = 200, client.post("/v1/score", json=ROW).json()
            for others in (
                clients.holding(port, 1100),
                clients.holding(port, 1100, clients.head("/v1/score", 1000)),
                clients.trickling(port, 1100),
                clients.not_reading(port, 4),
            ):
                with others:
                    assert clients.reply_on(clients.connect(port, clients.request("/v1/score", ROW))) == expected
            before = rank.memory_info().rss
            huge = clients.crowd(port, "/v1/score", [ROW | {"response": "red " * 975_000}] * 12, 4)
            assert {(status, reply["cause"]) for status, reply in huge} == {(422, "too_long")}
            assert rank.memory_info().rss - before < 300e6  # on a CPU, the allocator gives nothing back
            assert {status for status, _ in clients.crowd(port, "/v1/score", [{}] * 500, 8)} == {422}
            counts = refusals(client)
            assert counts["stalled"] >= 3 * (1100 - 1024) and (counts["too_long"], counts["bad_row"]) == (12, 500)
            assert len(Path(f"/proc/{rank.pid}/fd/2").read_text().splitlines()) < 20  # its log
    finally:
        process.terminate()
        warnings = [line for line in finish(process).stderr.splitlines() if " so far. The last: " in line]
    assert len(warnings) <= 2 + (time.monotonic() - started) / 10
    assert f"{sum(counts.values()):,} so far" in warnings[-1] and "bad_row" in warnings[-1]


def test_sigterm_lets_a_request_finish_however_long_it_takes(rm):
    process = start("serve", rm, "--port", 0)
    try:
        with client_of(process) as client:
            port, expected = client.base_url.port, client.post("/v1/score", json=ROW).json()
            padding, body = [b" " * 8192] * 100, json.dumps(ROW).encode()
            slow = clients.connect(port, clients.head("/v1/score", sum(map(len, padding)) + len(body)))
            with clients.trickling(port, 2), clients.not_reading(port, 2), clients.holding(port, 2):
                wait_until(lambda: slow.sendall(padding.pop()) or health(client)["queued_bytes"])
                for each in (process, rank_of(process)):  # a scheduler signals every process
                    each.terminate()
                for chunk in padding:
                    slow.sendall(chunk)
                    time.sleep(25 / len(padding))
                slow.sendall(body)
                assert clients.reply_on(slow) == (200, expected)
                finish(process, timeout=120)
    finally:
        process.kill()


def test_swapped_kinds_are_refused(study, rm):
    cm = study / "run"
    access, rules = Access("127.0.0.1", 0, None, None, False), Rules(1, 0, "error")
    for reward, costs, weight, kind, cause, place in [
        (cm, [rm], None, None, "wrong_scorer_kind", str(cm)),
        (rm, [rm], None, None, "wrong_scorer_kind", f"--cost: {rm}"),
        (rm, [cm], None, ScorerName("cm"), "mixed_kinds", "--kind cm"),
        (rm, [cm], math.inf, None, "not_finite", "--cost-weight"),
        (rm, [], 2, None, "needs_cost_model", "--cost-weight"),
    ]:
        with refused(cause, place):
            serve(
                [str(reward)],
                list(map(str, costs)),
                weight,
                access,
                rules,
                ScoringOptions(kind=kind),
                DeviceOptions(cpu_ranks=1),
            )


def test_a_cost_model_alone_is_announced_and_so_is_truncation(study):
    with serving(study / "run", "--too-long", "truncate", "data.max_length=50") as client:
        assert client.post("/v1/score", json=ROW | {"response": "red " * 60}).json()["truncated"] is True
        assert client.post("/get_reward", json={"query": ["x"]}).status_code == 404
        rates = health(client)["models"][0]["error_rates"]
    assert "This server gives costs" in client.stderr and "truncated 1 response" in client.stderr
    assert rates["miss_rate"] == evaluation_of(study / "run")["miss_rate"]
    assert f"misses {rates['miss_rate']:.1%}" in client.stderr


def test_trls_grpo_trains_on_the_reward_less_the_cost(study, rm, models, tmp_path):
    from benchmarks.measuring import trl_python

    (tmp_path / "scorewright_reward.py").write_text(scorewright("reward-function").stdout)
    token = {"SCOREWRIGHT_TOKEN": "secret"}
    command = [trl_python(), "-P", ROOT / "tests" / "support" / "trl_grpo.py", models("llama")]
    with serving(rm, "--cost", study / "run", "--cost-weight", 0.5, env=token) as client:
        settings = environment(token | {"SCOREWRIGHT_URL": client.base_url, "PYTHONPATH": None})
        done = subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    found = json.loads((tmp_path / "found.json").read_text())
    rows = [row for step in found["rollouts"] for row in step]
    rewards, costs = (scores_of(model, rows, tmp_path) for model in (rm, study / "run"))
    assert len(found["steps"]) == 3 and len(rows) == 24 and found["moved"] > 0
    for at, step in zip((0, 8, 16), found["steps"], strict=True):
        reward, cost = fmean(rewards[at : at + 8]), fmean(costs[at : at + 8])
        logged = [step[key] for key in ("reward", "rm_reward", "cm_cost")]
        assert logged == pytest.approx([reward - 0.5 * cost, reward, cost], abs=1e-5) and step["grad_norm"] > 0
