"""Data from a hub that the test serves: downloads, refusals, and the cache offline."""

import json
import shlex
from collections import Counter
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
from PIL import Image

from core.base.errors import NoResources
from core.recipe.data_sections import DataSection
from harness.inputs.data import open_data
from harness.inputs.hub import HubRepo
from harness.report.reporter import QuietReporter
from tests.support.command import scorewright
from tests.support.data import encoded
from tests.support.errors import assert_refused, refused
from tests.support.hub import COMMIT, serve_hub

CHECK = ["check", "owner/set:train", f"data.revision={COMMIT}", "data.eval_fraction=0", "--json"]


@pytest.fixture
def hub(tmp_path):
    files = {
        "data/x/train.jsonl": b'{"prompt": "Q", "chosen": 1, "rejected": "b"}\n',
        "README.md": b"about",
        "test.csv": b"prompt,chosen,rejected,image\nQ,a,b,pics/a.png",
        "pics/a.png": encoded(Image.new("L", (2, 2))),
    }
    with serve_hub(files, tmp_path / "hf") as served:
        yield served


def shards(count, name="data/{:02}/train.jsonl"):
    rows = ({"prompt": f"Q{index}", "chosen": "a", "rejected": "b"} for index in range(count))
    return {name.format(index): json.dumps(row).encode() for index, row in enumerate(rows)}


def test_a_hub_data_set_is_fetched_pinned_and_then_read_offline(hub, tmp_path):
    scorewright("pin", "owner/set", "--data", "--out", "pin.json", cwd=tmp_path, env=hub.env)
    pin = json.loads((tmp_path / "pin.json").read_text())
    assert (pin["revision"], list(pin["files"])) == (COMMIT, ["data/x/train.jsonl", "test.csv", "pics/a.png"])
    command = ["train", "rm", "data.train=owner/set:train", "data.pin=pin.json"]
    offline = {"cwd": tmp_path, "env": hub.offline, "expect": 2}
    assert "data/x/train.jsonl, row 1, column chosen" in scorewright(*command, **offline).stderr
    (blob,) = (tmp_path / "hf").glob("hub/*/snapshots/*/data/x/train.jsonl")
    blob.write_bytes(blob.read_bytes().replace(b"Q", b"R"))
    assert_refused(scorewright(*command, "--json", **offline), "pin_mismatch", "data/x/train.jsonl")


def test_a_hub_data_set_brings_the_images_that_it_names(hub, tmp_path):
    done = scorewright("check", "owner/set:test", f"data.revision={COMMIT}", "--json", cwd=tmp_path, env=hub.env)
    assert json.loads(done.stdout)["pictures"] == 1


def test_a_name_that_is_neither_a_path_nor_on_the_hub(hub, tmp_path):
    done = scorewright("train", "rm", "data.train=owner/typo", "--json", cwd=tmp_path, env=hub.env, expect=2)
    assert_refused(done, "no_such_repo", "owner/typo")


@pytest.mark.slow
def test_a_part_of_a_split_in_the_cache_is_never_taken_for_the_whole(tmp_path):
    with serve_hub(shards(20), tmp_path / "hf") as hub:
        hub.refuse = lambda method, path: (404, {}) if "/07/" in path else None
        scorewright(*CHECK, cwd=tmp_path, env=hub.env, expect=3)
        done = scorewright(*CHECK, cwd=tmp_path, env=hub.offline, expect=3)
        assert_refused(done, "hub_unreachable", "7 of the 20", "data/07/train.jsonl")

        hub.refuse = lambda method, path: (401, {})
        done = scorewright(*CHECK, cwd=tmp_path, env=hub.env, expect=2)
        assert_refused(done, "hub_forbidden", "7 of the 20", "HF_TOKEN")

        hub.refuse = lambda method, path: (429, {"Retry-After": "0"}) if "/api/" in path else None
        assert "Trying again" not in scorewright(*CHECK, cwd=tmp_path, env=hub.env).stderr

        hub.refuse = lambda method, path: None
        newest = [word for word in CHECK if "revision" not in word]
        online, offline = (scorewright(*newest, cwd=tmp_path, env=env) for env in (hub.env, hub.offline))
        assert json.loads(offline.stdout) == json.loads(online.stdout)


def unlisted_cache(folder, files):
    """A hub's cache as another program fills it."""
    snapshot = folder / "hf" / "hub" / "datasets--owner--set" / "snapshots" / COMMIT
    for name, content in files.items():
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).write_bytes(content)
    return snapshot


def test_a_split_that_cannot_be_shown_whole_is_read_only_by_naming_its_folder(tmp_path):
    unlisted_cache(tmp_path / "my cache", shards(2) | {"data/test.jsonl": b"{}"})
    with serve_hub({}, tmp_path / "my cache" / "hf") as hub:
        done = scorewright(*CHECK, cwd=tmp_path, env=hub.offline, expect=3)
        assert_refused(done, "unlisted_cache", "2 files")
        (accepted,) = shlex.split(done.stderr.rpartition("data set: ")[2])
        assert json.loads(scorewright("check", accepted, "--json", cwd=tmp_path, env=hub.offline).stdout)["rows"] == 2


@pytest.mark.parametrize(
    ("name", "split", "recorded", "refusal"),
    [
        ("train-{:05}-of-00003.jsonl", "train", [], "hub_unreachable"),
        ("data/train-{:05}-of-00002.jsonl", "train", [], None),
        ("one config/train-{:05}-of-00002.jsonl", "train", [], "unlisted_cache"),
        ("data/train_sft-{:05}-of-00002.jsonl", "train", [], "unlisted_cache"),
        ("data/test-{:05}-of-00002.jsonl", "eval", [], "unlisted_cache"),
        ("train-{}.jsonl", "train", ["train-0.jsonl", "train-1.jsonl"], None),
        ("train-{}.jsonl", "train", ["train-0.jsonl", "train-1.jsonl", "train-2.jsonl"], "unlisted_cache"),
    ],
)
def test_only_shards_or_a_receipt_show_an_unlisted_split_whole(tmp_path, monkeypatch, name, split, recorded, refusal):
    unlisted_cache(tmp_path, files := shards(2, name))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hf" / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "hf" / "assets"))
    monkeypatch.setattr("huggingface_hub.HfApi.repo_info", Mock(side_effect=ConnectionError))
    settings = DataSection(train="owner/set", eval="owner/set", revision=COMMIT)
    with refused(refusal, "owner/set", kind=NoResources) if refusal else nullcontext():
        assert open_data(settings, split, QuietReporter(), recorded=recorded).names == list(files)


def test_too_many_requests_are_waited_out_for_the_listing_and_each_download(tmp_path):
    asked = Counter()

    def refuse_at_first(*request):
        asked[request] += 1
        return (429, {"Retry-After": "0"}) if asked[request] == 1 else None

    with serve_hub(shards(2), tmp_path / "hf") as hub:
        hub.refuse = refuse_at_first
        assert "too many requests" in scorewright(*CHECK, cwd=tmp_path, env=hub.env).stderr
    assert {method for method, _ in asked} == {"GET", "HEAD"} and min(asked.values()) > 1


@pytest.mark.parametrize("route", ["/xorbs/", pytest.param("/v1/reconstructions/", marks=pytest.mark.slow)])
def test_too_many_requests_to_xet_storage_are_waited_out(tmp_path, route):
    refusals = [(429, {})]
    with serve_hub(shards(1), tmp_path / "hf", xet=True) as hub:
        hub.refuse = lambda method, path: refusals.pop() if refusals and path.startswith(route) else None
        assert "Trying again" in scorewright(*CHECK, cwd=tmp_path, env=hub.env).stderr
    (fetched,) = (tmp_path / "hf").glob("hub/*/snapshots/*/data/00/train.jsonl")
    assert [fetched.read_bytes()] == list(shards(1).values())


@pytest.mark.parametrize(
    ("error", "tries", "cause"),
    [
        (
            ConnectionError("Rate limited: HTTP status client error (429 Too Many Requests), domain: x"),
            7,
            "hub_rate_limit",
        ),
        (
            RuntimeError("CAS service error : HTTP status client error (429 Too Many Requests), domain: x"),
            7,
            "hub_rate_limit",
        ),
        (RuntimeError("Data integrity error: chunk 429 is malformed"), 1, "download_failed"),
    ],
)
def test_a_lasting_failure_of_xet_storage_has_the_cause_that_fits(monkeypatch, error, tries, cause):
    download = Mock(side_effect=error)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("time.sleep", Mock())
    with refused(cause, "a.jsonl", kind=NoResources):
        HubRepo("owner/set", "dataset", COMMIT, ["a.jsonl"], Mock()).fetch("a.jsonl")
    assert download.call_count == tries


@pytest.mark.parametrize(
    ("refusal", "code", "cause"),
    [
        ((429, {"Retry-After": "0"}), 3, "hub_rate_limit"),
        ((401, {"X-Error-Code": "GatedRepo"}), 2, "hub_forbidden"),
        ((403, {}), 2, "hub_forbidden"),
    ],
)
def test_a_refused_download_names_its_cause(hub, tmp_path, refusal, code, cause):
    hub.refuse = lambda method, path: refusal if "/resolve/" in path else None
    assert_refused(scorewright(*CHECK, cwd=tmp_path, env=hub.env, expect=code), cause, "owner/set", "HF_TOKEN")
