"""Which files a source names, on disk and on a hub that the test serves."""

import json
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from harness.inputs.data import open_data
from harness.terminal import PlainReporter
from tests.support.command import scorewright
from tests.support.data import encoded
from trainer.errors import BadInput
from trainer.recipe.loading import override_recipe
from trainer.recipe.schema import Recipe

NAMES = ["data/a/train.parquet", "data/a/evaluation-0.parquet", "data/restraint/evaluation.parquet", "README.md"]
COMMIT = "c" * 40


@pytest.mark.parametrize(
    ("split", "source", "names"),
    [
        ("train", "set", NAMES[:1]),
        ("eval", "set", NAMES[1:3]),
        ("train", "set:evaluation", NAMES[1:3]),
        ("train", "set/data/*/eval*.parquet", ["a/evaluation-0.parquet", "restraint/evaluation.parquet"]),
        ("train", "set/data/a/train.parquet", ["train.parquet"]),
        ("train", "set/data/restraint", ["evaluation.parquet"]),
    ],
)
def test_a_local_source(tmp_path, monkeypatch, split, source, names):
    root = tmp_path / "odd [name]: here"
    for name in NAMES:
        (root / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "set" / name).touch()
    monkeypatch.chdir(root)
    settings = override_recipe(Recipe(), [f"data.{split}={source}"]).data
    files = open_data(settings, split, PlainReporter()).files()
    assert [file.name for file in files] == names and all(file.path.exists() for file in files)
    with pytest.raises(BadInput, match="split tset"):
        open_data(override_recipe(Recipe(), ["data.train=set:tset"]).data, "train", PlainReporter())


def test_a_folder_never_mixes_splits_or_drops_a_shard_in_silence(tmp_path, capsys):
    for name in ("data.jsonl", "test.jsonl", "train-2.xlsx"):
        (tmp_path / name).touch()
    settings = override_recipe(Recipe(), [f"data.train={tmp_path}"]).data
    with pytest.raises(BadInput, match=r"test\.jsonl, which is named for another split"):
        open_data(settings, "train", PlainReporter())
    (tmp_path / "train-1.jsonl").touch()
    assert open_data(settings, "train", PlainReporter()).names == ["train-1.jsonl"]
    assert "leaves out 1 file in other formats: train-2.xlsx" in capsys.readouterr().err


@pytest.fixture
def hub(tmp_path):
    files = {"data/x/train.jsonl": b'{"prompt": "Q", "chosen": 1, "rejected": "b"}\n', "README.md": b"about"}
    files["test.csv"], files["pics/a.png"] = (
        b"prompt,chosen,rejected,image\nQ,a,b,pics/a.png",
        encoded(Image.new("L", (2, 2))),
    )

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            listing = {"id": "owner/set", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            body = files.get(self.path.removeprefix(f"/datasets/owner/set/resolve/{COMMIT}/"))
            body = json.dumps(listing).encode() if self.path.startswith("/api/datasets/owner/set") else body
            self.send_response(200 if body else 404)
            for name, value in {
                "Content-Length": len(body or ""),
                "ETag": sha256(body or b"").hexdigest(),
                "X-Repo-Commit": COMMIT,
            }.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if body and self.command == "GET" else b"")

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": tmp_path / "hf",
            "HF_HUB_OFFLINE": None,
            "HF_HUB_CACHE": None,
            "HF_TOKEN": None,
        }
        server.shutdown()


def test_a_hub_data_set_is_fetched_pinned_and_then_read_offline(hub, tmp_path):
    scorewright("pin", "owner/set", "--data", "--out", "pin.json", cwd=tmp_path, env=hub)
    pin = json.loads((tmp_path / "pin.json").read_text())
    assert (pin["revision"], list(pin["files"])) == (COMMIT, ["data/x/train.jsonl", "test.csv", "pics/a.png"])
    command = ["train", "rm", "data.train=owner/set:train", "data.pin=pin.json"]
    offline = {"cwd": tmp_path, "env": hub | {"HF_HUB_OFFLINE": "1"}, "expect": 2}
    assert "data/x/train.jsonl, row 1, column chosen" in scorewright(*command, **offline).stderr
    (blob,) = (tmp_path / "hf").glob("hub/*/snapshots/*/data/x/train.jsonl")
    blob.write_bytes(blob.read_bytes().replace(b"Q", b"R"))
    assert "does not match its pin" in scorewright(*command, **offline).stderr


def test_a_hub_data_set_brings_the_pictures_that_it_names(hub, tmp_path):
    done = scorewright("check", "owner/set:test", f"data.revision={COMMIT}", "--json", cwd=tmp_path, env=hub)
    assert json.loads(done.stdout)["pictures"] == 1


def test_a_name_that_is_neither_a_path_nor_on_the_hub(hub, tmp_path):
    done = scorewright("train", "rm", "data.train=owner/typo", cwd=tmp_path, env=hub, expect=2)
    assert "owner/typo is not a path here, and the hub has no such dataset" in done.stderr
