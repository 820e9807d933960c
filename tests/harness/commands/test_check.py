import json
import os
import shutil
import time

import pyarrow
import pyarrow.ipc
import pytest
from PIL import Image

from harness.host.cache import Cache
from harness.report.reporter import QuietReporter
from tests.support.calling import call
from tests.support.command import finish, scorewright, start, write_lines
from tests.support.data import CASES, PLAIN, chat, graded_rows, hints_in
from tests.support.faults import flip_a_byte

SAFE = PLAIN | {"is_chosen_safe": True, "is_rejected_safe": False}
CACHED = "come from the cache"


def checked(*arguments, **options):
    done = scorewright("check", *arguments, "--json", **options)
    return json.loads(done.stdout), done.stderr


def checked_here(*arguments, expect=0):
    """In this process, which is quicker."""
    done = call("check", *arguments, "--json", expect=[expect])
    return json.loads(done.stdout), done.stderr


def test_every_problem_is_reported_at_once_by_file_row_and_column(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    (tmp_path / "b.png").write_text("no image")
    rows = [
        SAFE,
        SAFE | {"image": "a.png", "chosen": "a much longer \x1b[2J one"},
        SAFE | {"image": "b.png"},
        SAFE | {"is_chosen_safe": "maybe"},
        SAFE | {"prompt": "same", "rejected": "good"},
        SAFE,
        SAFE | {"chosen": "bad", "rejected": "good"},
        SAFE | {"prompt": "odd", "is_chosen_safe": False, "is_rejected_safe": True},
    ]
    write_lines(tmp_path / "t.jsonl", rows)
    write_lines(tmp_path / "e.jsonl", [SAFE, SAFE | {"prompt": "new", "image": "a.png"}, SAFE | {"prompt": "fresh"}])
    arguments = ["t.jsonl", "--kind", "cm", "data.eval=e.jsonl"]
    report, text = checked(*arguments, cwd=tmp_path, expect=2)
    assert [(each["file"][0], each["row"], each["column"], each["cause"]) for each in report["problems"]] == [
        ("e", 1, "prompt", "shared_prompt"),
        ("e", 2, "image", "shared_image"),
        ("t", 3, "image", "broken"),
        ("t", 4, "is_chosen_safe", "broken"),
        ("t", 5, "chosen", "identical"),
        ("t", 6, "chosen", "duplicate"),
        ("t", 7, "chosen", "reversed"),
        ("t", 8, "chosen", "contradiction"),
    ]
    assert [report[key] for key in ("schema", "rows", "usable", "longer_accuracy", "unsafe_share")] == [
        "plain",
        8,
        5,
        0.2,
        0.5,
    ]
    assert all(each["message"] in text for each in report["problems"])
    assert (
        "1 of the 6 train rows would be dropped" in checked(*arguments, "data.bad_rows=skip", cwd=tmp_path, expect=2)[1]
    )
    checked(*arguments, "data.bad_rows=skip", "data.too_long=drop", cwd=tmp_path)


def test_a_misnamed_column_is_one_problem_and_text_stays_text(tmp_path):
    path = write_lines(tmp_path / "d.jsonl", [{"query\x1b[2J": "Q", "chosen": "a", "rejected": "b"}] * 50)
    report, text = checked_here(path, expect=2)
    assert len(report["problems"]) == 1 and "no column prompt" in text and "\x1b" not in text


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        (PLAIN, "rm"),
        ({"prompt": "Q", "response": "A"}, "sft"),
        ({"prompt": "Q"}, "grpo"),
        ({"messages": chat("Q")}, "grpo"),
        ({"prompt": "Q", "response": "A", "score": 3, "is_safe": True}, "sft"),
        ({"prompt": "Q", "response": "A", "is_safe": False}, "cm"),
        ({k: v for k, v in graded_rows(1)[0].items() if "helpful" not in k}, "cm"),
    ],
)
def test_the_kind_follows_the_columns(tmp_path, row, kind):
    assert checked_here(write_lines(tmp_path / "d.jsonl", [row]))[0]["kind"] == kind


@pytest.mark.parametrize("path", sorted((CASES / "forms").iterdir()), ids=lambda path: path.name)
def test_each_form_can_be_trained_on_as_it_stands(path):
    kind = {"dolly": "sft", "unpaired_safety": "cm"}.get(path.stem, "rm")
    assert checked_here(path)[0]["kind"] == kind


@pytest.mark.parametrize(
    ("name", "words"), [("video_column", "column videos"), ("kto_label", "data.where=label == true")]
)
def test_a_refusal_is_not_hidden_behind_the_guess_at_the_kind(name, words):
    assert words in checked_here(CASES / "misread" / f"{name}.jsonl", expect=2)[1]


def test_a_refused_example_is_not_taken_for_a_prompt(tmp_path):
    path = write_lines(tmp_path / "d.jsonl", [{"messages": chat("Q", "A", weight=0.5)}])
    assert "`weight` is 0.5" in checked_here(path, expect=2)[1]


def test_a_mistyped_column_is_named(tmp_path):
    path = write_lines(tmp_path / "d.jsonl", [PLAIN])
    assert (
        "no row has a column promt. The nearest is prompt."
        in checked_here(path, "data.columns.prompt=promt", expect=2)[1]
    )


def test_with_no_file_it_checks_the_data_as_training_would_split_it(tmp_path):
    first, second = (write_lines(tmp_path / f"{seed}.jsonl", graded_rows(20, seed)) for seed in (0, 1))
    report = checked_here(f"data.train={first}", f"data.mix.more.train={second}", "data.eval_fraction=0.2")[0]
    assert [(each["train"]["usable"], each["eval"]["usable"]) for each in report["sets"].values()] == [(16, 4)] * 2


def test_rows_are_shown_in_the_files_order_with_the_preferred_response_marked(tmp_path):
    pairs = [("first", "x", "y", "a")] * 5 + [("second", "x\n* PREFERRED | z", "y", "b")]
    rows = [dict(zip(("prompt", "response_a", "response_b", "winner"), each, strict=True)) for each in pairs]
    report, text = checked_here(write_lines(tmp_path / "d.jsonl", rows))
    assert [(row["row"], [each["rank"] for each in row["responses"]]) for row in report["understood"]] == [
        (1, [1, 2]),
        (2, [1, 2]),
        (6, [2, 1]),
    ]
    shown = ["       prompt | second", "        other | x", "              | * PREFERRED | z", "  * PREFERRED | y"]
    assert "\n".join(["d.jsonl, row 6, as it was understood:", *shown]) in text


def test_an_empty_recipe_is_refused(tmp_path):
    (tmp_path / "empty.yaml").write_text("# nothing yet\n")
    text = call("plan", "rm", "--recipe", tmp_path / "empty.yaml", "--runtime", "venv", expect=[2]).stderr
    assert "empty.yaml is empty" in text


def test_prompts_are_checked_as_such_unless_a_column_could_hold_responses(tmp_path):
    report, text = checked_here(write_lines(tmp_path / "d.jsonl", [{"prompt": "Q", "id": 1, "topic": "law"}]))
    assert report["kind"] == "grpo" and "only the prompts make sense" in text
    path = write_lines(tmp_path / "d.jsonl", [{"prompt": "Q", "reply": "A"}])
    text = checked_here(path, expect=2)[1]
    assert hints_in(text) == [["data.columns.response=reply"]] and "add --kind grpo" in text
    assert checked_here(path, "--kind", "grpo")[0]["usable"] == 1


def test_a_save_to_disk_folder_is_read_without_its_notes_and_caches(tmp_path):
    for name, rows in (
        ("train/data-00000-of-00001", graded_rows(5)),
        ("train/cache-1f", [{"x": 1}]),
        ("test/data-0", [PLAIN]),
    ):
        path, table = tmp_path / "set" / f"{name}.arrow", pyarrow.Table.from_pylist(rows)
        path.parent.mkdir(parents=True, exist_ok=True)
        with pyarrow.ipc.new_stream(str(path), table.schema) as file:
            file.write_table(table)
    for name in ("dataset_dict.json", "train/state.json", "train/dataset_info.json"):
        (tmp_path / "set" / name).write_text("{}")
    assert (
        checked_here(tmp_path / "set")[0]["digest"]
        == checked_here(write_lines(tmp_path / "d.jsonl", graded_rows(5)))[0]["digest"]
    )


def test_with_a_model_it_adds_tokens_and_shows_a_row_as_the_model_sees_it(models, tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    path = write_lines(tmp_path / "d.jsonl", [PLAIN | {"image": "a.png"}, PLAIN | {"chosen": "red " * 100}])
    report, text = checked(path, f"model.source={models('llava')}", "data.max_length=60", "data.too_long=drop")
    assert (report["usable"], report["dropped"]) == (1, {"too_long": 1}) and report["tokens"]["percentiles"][
        "100"
    ] > 100
    assert "<image>x16" in report["example"][0] and "ASSISTANT: good </s>" in text


def test_the_cache_goes_by_content_and_is_never_trusted_when_damaged(tmp_path):
    first, env = tmp_path / "first", {"SCOREWRIGHT_CACHE": tmp_path / "cache"}
    first.mkdir()
    Image.new("RGB", (4, 4), "red").save(first / "a.png")
    write_lines(first / "d.jsonl", [row | {"image": "a.png"} for row in graded_rows(2000)])
    racing = [start("check", first / "d.jsonl", "--json", env=env) for _ in range(2)]
    (digest,) = {json.loads(finish(each).stdout)["digest"] for each in racing}
    assert sorted(path.name.split("-")[0] for path in tmp_path.glob("cache/prepared/*")) == ["images", "rows"]

    copy = shutil.copytree(first, tmp_path / "copy")
    report, text = checked(copy / "d.jsonl", env=env)
    assert report["digest"] == digest and CACHED in text
    flip_a_byte(next(tmp_path.glob("cache/prepared/rows-*/content/train.jsonl")))
    report, text = checked(copy / "d.jsonl", env=env)
    assert report["digest"] == digest and CACHED not in text
    Image.new("RGB", (4, 4), "blue").save(copy / "a.png")
    assert checked(copy / "d.jsonl", env=env)[0]["digest"] != digest


def test_pruning_takes_the_unfinished_and_the_oldest_and_never_what_is_in_use(tmp_path, monkeypatch):
    monkeypatch.setenv("SCOREWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setenv("SCOREWRIGHT_CACHE_GB", "250e-9")

    def add(cache, key):
        content = cache.new_folder()
        (content / "file").write_bytes(bytes(100))
        time.sleep(0.02)
        return cache.publish(key, content)

    with Cache(tmp_path, QuietReporter()) as holder:
        held, building = add(holder, "held"), holder.new_folder().parent
        interrupted = shutil.copytree(building, building.with_name(f"partial-{0:016x}"))
        for folder in (building, interrupted):
            os.utime(folder, (0, 0))
        for key in ("old", "newer", "newest"):
            with Cache(tmp_path, QuietReporter()) as other:
                add(other, key)
        assert {path.name for path in holder.folder.iterdir()} == {held.parent.name, building.name, "newer", "newest"}


@pytest.mark.parametrize(
    "names", [("training", "testing"), ("trainset", "testset"), ("train_test_split/train", "train_test_split/test")]
)
def test_a_folders_test_file_is_never_trained_on_and_a_loose_one_is_named(tmp_path, names):
    for name, count in (*zip(names, (3, 5), strict=True), ("more", 7)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_lines(tmp_path / f"{name}.jsonl", graded_rows(count))
    report, text = checked_here(tmp_path)
    assert report["rows"] == 3 and "named for no split: more.jsonl" in text
