"""Scoring many responses and many rows, and a server under load."""

import json
import random
import re
import statistics
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx

from benchmarks import workloads
from benchmarks.measuring import COMMAND, ROOT, read_lines, run_side, scorewright, write_lines

CLIENTS, SECONDS = 32, 60
BAD = [b"{oops", b'{"prompt": "Q"}', b'{"prompt": "Q", "response": "R", "image": "a.png"}', b"[" * 9999]


def tiny_scorer(settings):
    run = settings.scratch / "run"
    scorewright("train", "rm", "train.max_steps=5", "train.precision=fp32", "--out", run, *settings.device_options)
    return run


def short_rows(count):
    generator = random.Random(0)
    return ({"prompt": workloads.words(generator, 4), "response": workloads.words(generator, 6)} for _ in range(count))


def scoring(settings):
    generator, rows = random.Random(0), workloads.llava_rows(settings.scratch, 6)
    for index, row in enumerate(rows):
        workloads.make_image(row["image"], index)
        row["responses"] = [workloads.response(generator) for _ in range(16)]
    (settings.scratch / "rows.json").write_text(json.dumps(rows))
    task = {"model": workloads.build_llava(settings.scratch / "llava"), "batches": settings.scratch / "rows.json"}
    found = run_side(settings, "best_of_16", task)
    ratios = found["ratios"]
    print(f"16 responses to one prompt: {statistics.median(ratios):.1f} times as fast as a padded batch", end=" ")
    print(f"({min(ratios):.1f} to {max(ratios):.1f}); the scores differ by at most {found['difference']:.1e}")

    run = tiny_scorer(settings)
    for count in (10_000, 100_000):
        data = write_lines(settings.scratch / f"{count}.jsonl", short_rows(count))
        done = scorewright("score", run, "--data", data, "--out", data.with_suffix(".out"), *settings.device_options)
        print(
            f"`score` of {count:,} rows: {done.seconds:.0f} s, {done.peak_bytes / 1e6:.0f} MB in its largest process,",
            end=" ",
        )
        print(f"{done.own_peak_bytes / 1e6:.0f} MB in the harness")


def serving(settings):
    run, data = tiny_scorer(settings), write_lines(settings.scratch / "rows.jsonl", short_rows(500))
    scorewright("score", run, "--data", data, "--out", data.with_suffix(".out"), *settings.device_options)
    rows = read_lines(data.with_suffix(".out"))
    command = [*COMMAND, "serve", run, "--port", "0", *settings.device_options]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            url, deadline = re.search(r"http://\S+", server.stdout.readline())[0], time.monotonic() + SECONDS
            with ThreadPoolExecutor(CLIENTS) as pool:
                outcomes = sum(pool.map(lambda seed: _client(url, rows, seed, deadline), range(CLIENTS)), Counter())
            health = httpx.get(f"{url}/health", trust_env=False).json()
        finally:
            server.terminate()
    batched = health["requests_scored"] / health["batches"]
    print(f"{CLIENTS} clients for {SECONDS} s: {dict(outcomes)}; {batched:.1f} requests a batch")
    if outcomes.keys() - {"own score", "bad request refused", "overload"}:
        raise SystemExit("the server failed a client")


def _client(url, rows, seed, deadline):
    generator, outcomes = random.Random(seed), Counter()
    with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
        while time.monotonic() < deadline:
            row, is_bad = generator.choice(rows), generator.random() < 0.2
            answer = client.post("/v1/score", content=generator.choice(BAD) if is_bad else json.dumps(row))
            if answer.status_code in (429, 503):
                outcomes["overload"] += 1
            elif is_bad and answer.is_client_error:
                outcomes["bad request refused"] += 1
            elif not is_bad and answer.is_success:
                outcomes["own score" if abs(answer.json()["score"] - row["score"]) < 1e-5 else "another score"] += 1
            else:
                outcomes[f"status {answer.status_code}"] += 1
    return outcomes
