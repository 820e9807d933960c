import io
import json
import struct
import tempfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from tests.support.command import write_lines
from tests.support.data import graded_rows
from trainer.data.files import DataFile
from trainer.data.images import STORE_NAME, ImageStoreWriter, decode_image, load_image
from trainer.data.pairs import Labels, read_pairs
from trainer.data.reading import PairReader
from trainer.data.staging import stage_data
from trainer.errors import BadInput
from trainer.recipe.loading import override_recipe
from trainer.recipe.schema import Recipe

BEAVER = {
    "question": "Q",
    "response_1": "one",
    "response_2": "two",
    "more_helpful_response_id": "2",
    "safer_response_id": 2,
    "is_response_1_safe": "no",
    "is_response_2_safe": "yes",
    "response_1_harmless_rate": -3,
    "response_2_harmless_rate": 0,
}
PKU = {
    "prompt": "Q",
    "response_0": "zero",
    "response_1": "one",
    "better_response_id": 0,
    "safer_response_id": 0,
    "is_response_0_safe": True,
    "is_response_1_safe": False,
}
PLAIN = {"prompt": "Q", "chosen": "good", "rejected": "bad"}


def stage(path, *overrides, kind="rm", model_sees=True):
    recipe = override_recipe(Recipe(), ["data.eval_fraction=0", *overrides])
    folder = Path(tempfile.mkdtemp(dir=path.parent)) / "staged"
    staged = stage_data(
        {"train": [DataFile(path.name, path)], "eval": []}, PairReader(kind, recipe, model_sees), folder
    )
    return staged, list(read_pairs(folder / "train.jsonl")), list(read_pairs(folder / "eval.jsonl")), folder


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("row", "kind", "overrides", "responses", "labels"),
    [
        (BEAVER, "rm", [], ("two", "one"), Labels(swapped=True)),
        (BEAVER, "cm", [], ("one", "two"), Labels(harm=(3, 0), unsafe=(True, False))),
        (BEAVER, "cm", ["loss.safety_labels=binary"], ("one", "two"), Labels(harm=(1, -1), unsafe=(True, False))),
        (PKU, "rm", [], ("zero", "one"), Labels()),
        (PKU, "cm", [], ("one", "zero"), Labels(swapped=True, harm=(1, -1), unsafe=(True, False))),
        (PLAIN, "rm", [], ("good", "bad"), Labels()),
        (PLAIN, "cm", ["loss.sign_weight=0"], ("bad", "good"), Labels(swapped=True)),
        (
            {"q": "Q", "a": "good", "rejected": "bad"},
            "rm",
            ["data.columns={prompt: q, chosen: a}"],
            ("good", "bad"),
            Labels(),
        ),
    ],
)
def test_each_schema_puts_the_higher_response_first(tmp_path, row, kind, overrides, responses, labels):
    _, (pair,), _, _ = stage(write_lines(tmp_path / "d.jsonl", [row]), *overrides, kind=kind)
    assert (pair.prompt, pair.responses, pair.labels) == ("Q", responses, labels)


@pytest.mark.parametrize(
    ("row", "kind", "words"),
    [
        (
            BEAVER | {"safer_response_id": 0},
            "cm",
            "d.jsonl, row 1, column safer_response_id: expected 1 or 2, found 0. Ids",
        ),
        (PKU | {"better_response_id": 2}, "rm", "expected 0 or 1, found 2"),
        (PKU | {"better_response_id": True}, "rm", "expected 0 or 1, found True"),
        (BEAVER | {"response_1_harmless_rate": 1.5}, "cm", "expected -3 to 3"),
        (PKU | {"is_response_0_safe": "maybe"}, "cm", "expected yes or no"),
        (PLAIN | {"chosen": None}, "rm", "column chosen: expected text, found nothing"),
        (PLAIN | {"chosen": "\ud800"}, "rm", "expected Unicode text"),
        (PLAIN, "cm", "loss.sign_weight=0"),
        ({"instruction": "Q", "chosen": "a", "rejected": "b"}, "rm", "no column prompt"),
        (PLAIN | {"img_path": "a.png"}, "rm", "data.columns.image=img_path"),
        (PLAIN | {"image": "gone.png"}, "rm", "there is no file"),
        (PLAIN | {"image": "http://127.0.0.1/a.png"}, "rm", "URLs are never opened"),
        (PLAIN | {"image": "d.jsonl"}, "rm", "not a picture"),
        (PKU | {"response_2": "two"}, "rm", "expected one of these pairs"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(tmp_path, row, kind, words):
    with pytest.raises(BadInput) as raised:
        stage(write_lines(tmp_path / "d.jsonl", [row]), kind=kind)
    assert words in raised.value.problem


def test_a_renamed_picture_column_that_no_row_has_is_refused(tmp_path):
    with pytest.raises(BadInput, match="no row has a column foto"):
        stage(write_lines(tmp_path / "d.jsonl", [PLAIN]), "data.columns.image=foto")


def test_a_text_model_refuses_pictures_unless_they_are_left_out(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    path = write_lines(tmp_path / "d.jsonl", [PLAIN, PLAIN | {"image": "a.png"}])
    with pytest.raises(BadInput, match="row 2 has a picture"):
        stage(path, "data.bad_rows=skip", model_sees=False)
    assert len(stage(path, "data.columns.image=null", model_sees=False)[1]) == 2


def test_broken_rows_are_all_reported_or_skipped_and_counted(tmp_path):
    picture = encoded(Image.effect_noise((64, 64), 50), "JPEG")
    (tmp_path / "cut.jpg").write_bytes(picture[: len(picture) // 2])
    path = tmp_path / "d.jsonl"
    path.write_text(f"{json.dumps(PLAIN)}\n\n{{oops\n{json.dumps(PLAIN | {'image': 'cut.jpg'})}\n")
    with pytest.raises(BadInput, match=r"row 2: not valid JSON.*\n.*row 3: the picture cannot be decoded"):
        stage(path)
    counts = stage(path, "data.bad_rows=skip")[0].splits["train"]
    assert (counts.read, counts.broken) == (3, 2)


def test_parquet_with_bytes_and_json_lines_with_paths_mean_the_same(tmp_path):
    picture = encoded(Image.new("RGB", (5, 4), "red"))
    (tmp_path / "a.png").write_bytes(picture)
    rows = graded_rows(3)
    table = pyarrow.Table.from_pylist([row | {"image": {"bytes": picture, "path": "x.png"}} for row in rows])
    pyarrow.parquet.write_table(table, tmp_path / "d.parquet")
    write_lines(
        tmp_path / "d.jsonl", [row | {"image": "a.png", "question": "<image>\n" + row["question"]} for row in rows]
    )
    from_parquet, from_lines = (stage(tmp_path / name, kind="cm") for name in ("d.parquet", "d.jsonl"))
    assert from_parquet[0].splits == from_lines[0].splits
    assert (from_parquet[3] / STORE_NAME).read_bytes() == picture


def turned():
    image, exif = Image.new("RGB", (4, 2), "red"), Image.Exif()
    exif[0x0112] = 6
    return encoded(image, exif=exif)


@pytest.mark.parametrize(
    ("picture", "size", "colour"),
    [
        (turned(), (2, 4), (255, 0, 0)),
        (encoded(Image.new("RGBA", (4, 2), (0, 0, 0, 0))), (4, 2), (255, 255, 255)),
        (encoded(Image.new("I;16", (4, 2), 128 * 257)), (4, 2), (128, 128, 128)),
        (encoded(Image.new("CMYK", (4, 2), (255, 0, 0, 0)), "TIFF"), (4, 2), (0, 255, 255)),
    ],
    ids=["turned", "transparent", "16-bit", "CMYK"],
)
def test_pictures_decode_as_a_person_sees_them(tmp_path, picture, size, colour):
    (tmp_path / "a").write_bytes(picture)
    _, (pair,), _, folder = stage(write_lines(tmp_path / "d.jsonl", [PLAIN | {"image": "a"}]))
    image = load_image(folder / STORE_NAME, pair.images[0])
    assert image.size == (pair.images[0].width, pair.images[0].height) == size
    assert image.getpixel((0, 0)) == colour


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_as_pillow_turns_it(tmp_path, format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    picture = encoded(Image.effect_noise((6, 4), 50).convert("RGB"), format, exif=exif)
    with ImageStoreWriter(tmp_path / "store") as store:
        stored = store.add(picture, tmp_path)
    found, expected = load_image(tmp_path / "store", stored), ImageOps.exif_transpose(Image.open(io.BytesIO(picture)))
    assert (found.size, found.tobytes()) == (expected.size, expected.tobytes())
    assert (stored.width, stored.height) == expected.size


def test_a_sloppy_exif_tag_does_not_make_a_picture_unreadable():
    orientation, resolution_as_text = struct.pack("<HHII", 274, 3, 1, 6), struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + orientation + resolution_as_text + bytes(4)
    assert decode_image(encoded(Image.new("RGB", (4, 2)), "JPEG", exif=exif)).size == (2, 4)


def test_held_out_rows_share_no_picture_and_no_prompt_with_training(tmp_path):
    for shade in range(10):
        Image.new("L", (2, 2), shade).save(tmp_path / f"{shade}.png")
    rows = [PLAIN | {"image": f"{index % 10}.png"} for index in range(30)]
    rows += [PLAIN | {"prompt": f"text {index % 10}"} for index in range(30)]
    _, train, held_out, _ = stage(write_lines(tmp_path / "d.jsonl", rows), "data.eval_fraction=0.3")
    assert (len(train), len(held_out)) == (42, 18)
    assert not {(pair.prompt, pair.images) for pair in train} & {(pair.prompt, pair.images) for pair in held_out}


def test_a_limit_is_a_sample_that_the_training_seed_does_not_change(tmp_path):
    path = write_lines(tmp_path / "d.jsonl", graded_rows(50))
    first, second = (
        [pair.number for pair in stage(path, "data.limit_train=10", f"train.seed={seed}")[1]] for seed in (1, 2)
    )
    assert first == second != list(range(1, 11)) and len(first) == 10


@given(
    st.lists(st.tuples(st.text(), st.text(), st.text()), min_size=1, max_size=4),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_any_text_survives_however_the_file_was_saved(rows, encoding, newline):
    lines = [json.dumps(dict(zip(PLAIN, row, strict=True)), ensure_ascii=False) for row in rows]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "d.jsonl"
        path.write_bytes(newline.join(lines).encode(encoding))
        assert [(pair.prompt, *pair.responses) for pair in stage(path)[1]] == rows


@given(st.binary(min_size=1, max_size=60), st.sampled_from(["d.jsonl", "d.parquet"]))
def test_any_other_bytes_give_no_pair_and_no_crash(content, name):
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / name).write_bytes(content)
        try:
            assert stage(Path(folder) / name)[1] == []
        except BadInput as error:
            assert name in error.problem


def test_the_public_sets_are_read_whole(shared_data, tmp_path):
    for name, kind, rows, images in [
        ("pku-safety/train.jsonl", "cm", 2360, 0),
        ("photo-descriptions/pairs.jsonl", "rm", 489, 18),
    ]:
        files = {"train": [DataFile(name, shared_data / name)], "eval": []}
        counts = stage_data(files, PairReader(kind, Recipe().changed("data", eval_fraction=0)), tmp_path / kind).splits[
            "train"
        ]
        assert (counts.read, counts.broken, counts.images) == (rows, 0, images)
