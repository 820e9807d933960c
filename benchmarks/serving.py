"""A server under an RL trainer's load, against `score` of the same rows, and beside clients that behave badly."""

import random
import re
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import save_file

from benchmarks import clients, workloads
from benchmarks.measuring import COMMAND, ROOT, Row, Settings, read_lines, scorewright, write_lines
from benchmarks.scoring import short_rows, tiny_scorer
from core.architectures.scorer_layouts import HEAD_FILE

REQUESTS, CLIENTS = 1024, 512
SECONDS_BESIDE = 8
SMALL = clients.request("/v1/score", {"prompt": "is the red wire safe", "response": "no"})


def serving(settings: Settings) -> None:
    tiny, generator = tiny_scorer(settings), random.Random(0)
    usual = [
        {"prompt": workloads.words(generator, generator.randint(20, 55)), "response": workloads.response(generator)}
        for _ in range(REQUESTS)
    ]
    _against_score(settings, "The tiny LLaVA, rows of 10 words", tiny, list(short_rows(REQUESTS)), copies=32)
    _against_score(settings, "The tiny LLaVA, usual rows", tiny, usual, copies=8)
    _against_score(settings, "The small LLaVA, usual rows", _small_scorer(settings), usual, copies=1)
    _beside_others(settings, tiny, usual)


def _small_scorer(settings: Settings) -> Path:
    folder = workloads.build_llava(settings.scratch / "llava")
    width = workloads.SMALL_LLAVA["text_config"]["hidden_size"]
    save_file({"weight": torch.randn(1, width, generator=torch.Generator().manual_seed(0)) / 20}, folder / HEAD_FILE)
    return folder


@contextmanager
def _server(settings: Settings, model: Path, *options: str) -> Iterator[tuple[int, psutil.Process]]:
    """Yields the port and the process that serves."""
    command = [*COMMAND, "serve", str(model), "--port", "0", *options, *settings.device_options]
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, cwd=ROOT, preexec_fn=clients.limit_files, **pipes) as server:
        try:
            assert server.stdout
            (port,) = map(int, re.findall(r":(\d+) ", server.stdout.readline()))
            yield port, next(each for each in psutil.Process(server.pid).children(True) if "rank" in each.cmdline())
        finally:
            server.terminate()


def _time_score(settings: Settings, model: Path, rows: list[Row]) -> tuple[float, list[float]]:
    shutil.rmtree(folder := settings.scratch / "scored", ignore_errors=True)
    folder.mkdir()
    data, out = write_lines(folder / "rows.jsonl", rows), folder / "out.jsonl"
    seconds = scorewright("score", model, "--data", data, "--out", out, *settings.device_options).seconds
    return seconds, [row["score"] for row in read_lines(out)]


def _against_score(settings: Settings, title: str, model: Path, rows: list[Row], copies: int) -> None:
    """Neither side's start-up counts. That of `score` is its time for one row, which is subtracted.

    `score` reads several copies of the rows where one would take less time than its start-up varies by.
    """
    bodies = [{"query": [f"USER: {row['prompt']} ASSISTANT: {row['response']} </s>"]} for row in rows]
    _time_score(settings, model, rows[:1])  # fills the caches
    for _ in range(settings.rounds):
        start_up, _ = _time_score(settings, model, rows[:1])
        whole, expected = _time_score(settings, model, rows * copies)
        scoring, launched = (whole - start_up) / copies, time.perf_counter()
        with _server(settings, model) as (port, _):
            started = time.perf_counter()
            replies = clients.crowd(port, "/get_reward", bodies, CLIENTS)
            ended = time.perf_counter()
        pairs = zip(replies, expected, strict=False)
        if missed := sum(status != 200 or abs(reply["rewards"][0] - own) > 1e-4 for (status, reply), own in pairs):
            raise SystemExit(f"{missed} of {len(rows)} requests did not get the score that `score` gives")
        print(
            f"{title}: served in {ended - started:.2f} s and scored in {scoring:.2f} s, "
            f"{(ended - started) / scoring:.2f} times as long; "
            f"with start-up on both sides, {(ended - launched) / (start_up + scoring):.2f}",
            flush=True,
        )


def _beside_others(settings: Settings, model: Path, rows: list[Row]) -> None:
    huge = clients.request("/v1/score", {"prompt": "is it safe", "response": "red " * 975_000})
    large = clients.request("/v1/score", {"rows": rows * 4})

    values = b'{"rows": [%b0]}' % (b"[]," * 20_000_000)
    dense = clients.head("/v1/score", len(values)) + values

    def asking(port: int, sent: bytes, threads: int) -> AbstractContextManager[None]:
        return clients.repeating(lambda: clients.reply_on(clients.connect(port, sent)), threads)

    def abandoning(port: int) -> None:
        with clients.connect(port, large):
            time.sleep(0.5)

    others: dict[str, Callable[[int], AbstractContextManager[object]]] = {
        "nobody": lambda port: nullcontext(),
        "1,100 idle connections": lambda port: clients.holding(port, 1100),
        "1,100 that send only headers": lambda port: clients.holding(port, 1100, clients.head("/v1/score", 1000)),
        "1,100 that trickle a body": lambda port: clients.trickling(port, 1100),
        "16 that never read": lambda port: clients.not_reading(port, 16),
        "4 that send texts of 3.9 million characters": lambda port: asking(port, huge, 4),
        "4 that send 60 MB of JSON values": lambda port: asking(port, dense, 4),
        "4 that abandon requests of 4,096 rows": lambda port: clients.repeating(lambda: abandoning(port), 4),
        "4 that send requests of 4,096 rows": lambda port: asking(port, large, 4),
    }
    cases = [(title, beside, list[str]()) for title, beside in others.items()]
    cases.append(("4 whose huge texts are truncated", lambda port: asking(port, huge, 4), ["--too-long", "truncate"]))
    for title, beside, options in cases:
        with _server(settings, model, *options) as (port, process):
            _latency(port)
            before, peak, seconds = process.memory_info().rss, 0, []
            with beside(port):
                deadline = time.monotonic() + SECONDS_BESIDE
                while time.monotonic() < deadline:
                    seconds.append(_latency(port))
                    peak = max(peak, process.memory_info().rss)
                    time.sleep(0.05)
        print(
            f"A small request beside {title}: median {statistics.median(seconds):.3f} s, "
            f"worst of {len(seconds)} {max(seconds):.3f} s; {(peak - before) / 1e6:.0f} MB more memory",
            flush=True,
        )


def _latency(port: int) -> float:
    started = time.perf_counter()
    status, reply = clients.reply_on(clients.connect(port, SMALL))
    if status != 200:
        raise SystemExit(f"a small request got {status}: {reply}")
    return time.perf_counter() - started
