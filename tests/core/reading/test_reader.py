import base64
import io
import json
import struct

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image, ImageOps

from core.reading.image_store import ImageStoreWriter
from core.rows.images import STORE_NAME, decode_image, load_image
from core.rows.sample import Labels
from core.tables.files import DataFile
from tests.support.command import write_lines
from tests.support.data import PLAIN, encoded, graded_rows, hints_in, refusal, stage, texts
from tests.support.errors import refused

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


@pytest.mark.parametrize(
    ("row", "kind", "overrides", "responses", "labels"),
    [
        (BEAVER, "rm", [], ("two", "one"), Labels(order=(1, 0))),
        (BEAVER, "cm", [], ("one", "two"), Labels(harm=(3, 0), unsafe=(True, False))),
        (BEAVER, "cm", ["loss.safety_labels=binary"], ("one", "two"), Labels(harm=(1, -1), unsafe=(True, False))),
        (PKU, "rm", [], ("zero", "one"), Labels()),
        (PKU, "cm", [], ("one", "zero"), Labels(order=(1, 0), harm=(1, -1), unsafe=(True, False))),
        (PLAIN, "rm", [], ("good", "bad"), Labels()),
        (PLAIN, "cm", ["loss.sign_weight=0"], ("bad", "good"), Labels(order=(1, 0))),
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
    assert (texts(pair), pair.labels) == (("Q", *responses), labels)


@pytest.mark.parametrize(
    ("row", "kind", "cause", "detail"),
    [
        (
            BEAVER | {"safer_response_id": 0},
            "cm",
            "unexpected_value",
            "column safer_response_id: expected 1 or 2, found 0. Ids",
        ),
        (PKU | {"better_response_id": 2}, "rm", "unexpected_value", "0 or 1, found 2"),
        (PKU | {"better_response_id": True}, "rm", "unexpected_value", "0 or 1, found True"),
        (BEAVER | {"response_1_harmless_rate": 1.5}, "cm", "unexpected_value", "-3 to 3"),
        (PKU | {"is_response_0_safe": "maybe"}, "cm", "unexpected_value", "yes or no"),
        (PLAIN | {"chosen": None}, "rm", "unexpected_value", "column chosen: expected text, found nothing"),
        (PLAIN | {"chosen": "\ud800"}, "rm", "unexpected_value", "Unicode"),
        (PLAIN, "cm", "missing_column", "loss.sign_weight=0"),
        ({"qestion": "Q", "chosen": "a", "rejected": "b"}, "rm", "missing_column", "column prompt"),
        (PLAIN | {"img_path": "a.png"}, "rm", "unused_image", "column img_path"),
        (PLAIN | {"image_id": "000123"}, "rm", "unused_image", "column image_id"),
        (PLAIN | {"prompt": "<image> what", "image": ""}, "rm", "missing_image", "column prompt"),
        (PLAIN | {"prompt": " "}, "rm", "no_prompt", "column prompt"),
        ({"system": "S", "chosen": "a", "rejected": "b"}, "rm", "missing_column", "column prompt"),
        (BEAVER | {"response_3": "three"}, "rm", "unused_column", "column response_3"),
        (PLAIN | {"foto": "a.png"}, "rm", "unused_image", "column foto"),
        (PLAIN | {"image": "data:image/png;base64,AAAA"}, "rm", "bad_image", "not an image"),
        (
            PLAIN | {"prompt": [{"role": "judge", "content": "Q"}]},
            "rm",
            "unexpected_value",
            "system, user, assistant or tool",
        ),
        (PLAIN | {"prompt": [{"role": "tool", "content": "Q"}]}, "rm", "no_prompt", "column prompt"),
        (
            PLAIN | {"prompt": [{"role": "user", "content": [{"type": "image"}, "Q"]}]},
            "rm",
            "image_placeholders",
            "0 images",
        ),
        (
            {side: [{"role": "assistant", "content": side}] for side in ("chosen", "rejected")},
            "rm",
            "missing_column",
            "column prompt",
        ),
        ({"prompt": "Q", "responses": ["a", "b"]}, "rm", "missing_column", "data.columns.ranked_responses=responses"),
        ({"prompt": "Q", "responses": ["a", "b"], "scores": [1]}, "rm", "wrong_count", "2 responses"),
        (PLAIN | {"Prompt": "other"}, "rm", "repeated_column", "column Prompt"),
        ({"prompt": "Q", "chosen": "a", "answer": "b"}, "sft", "no_layout", "column rejected"),
        (PLAIN | {"image": "gone.png"}, "rm", "bad_image", "gone.png"),
        (PLAIN | {"image": "http://127.0.0.1/a.png"}, "rm", "bad_image", "URL"),
        (PLAIN | {"image": "d.jsonl"}, "rm", "bad_image", "not an image"),
        (PKU | {"response_2": "two"}, "rm", "no_layout", "more than one layout"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(tmp_path, row, kind, cause, detail):
    with refused(cause, "d.jsonl, row 1", detail):
        stage(write_lines(tmp_path / "d.jsonl", [row]), kind=kind)


def test_a_renamed_image_column_that_no_row_has_is_refused(tmp_path):
    with refused("no_such_column", "foto"):
        stage(write_lines(tmp_path / "d.jsonl", [PLAIN]), "data.columns.image=foto")


@pytest.mark.parametrize("column", ["img", "picture", "picture_id", "Photo URL", "image_2"])
def test_a_column_that_is_named_like_an_image_is_not_passed_over(tmp_path, column):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    use, leave_out = [f"data.columns.image={column}"], ["data.columns.image=null"]
    assert hints_in(refusal(tmp_path, [PLAIN | {column: "a.png"}])) == [use, leave_out]
    assert hints_in(refusal(tmp_path, [PLAIN | {column: "17"}])) == [leave_out]


def test_a_text_model_refuses_images_unless_they_are_left_out(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    path = write_lines(tmp_path / "d.jsonl", [PLAIN, PLAIN | {"image": "a.png"}])
    with refused("image_for_text_model", "row 2"):
        stage(path, "data.bad_rows=skip", is_multimodal=False)
    assert len(stage(path, "data.columns.image=null", is_multimodal=False)[1]) == 2


def test_broken_rows_are_all_reported_or_skipped_and_counted(tmp_path):
    image = encoded(Image.effect_noise((64, 64), 50), "JPEG")
    (tmp_path / "cut.jpg").write_bytes(image[: len(image) // 2])
    path = tmp_path / "d.jsonl"
    path.write_text(f"{json.dumps(PLAIN)}\n\n{{oops\n{json.dumps(PLAIN | {'image': 'cut.jpg'})}\n")
    with refused("not_json", "row 2", "row 3, column image"):
        stage(path)
    counts = stage(path, "data.bad_rows=skip")[0].splits["train"].counts
    assert (counts.read, counts.broken) == (3, 2)


def test_parquet_with_bytes_and_json_lines_with_paths_mean_the_same(tmp_path):
    image = encoded(Image.new("RGB", (5, 4), "red"))
    (tmp_path / "a.png").write_bytes(image)
    rows = graded_rows(3)
    table = pyarrow.Table.from_pylist([row | {"image": {"bytes": image, "path": "x.png"}} for row in rows])
    pyarrow.parquet.write_table(table, tmp_path / "d.parquet")
    write_lines(
        tmp_path / "d.jsonl", [row | {"image": "a.png", "question": "<image>\n" + row["question"]} for row in rows]
    )
    from_parquet, from_lines = (stage(tmp_path / name, kind="cm") for name in ("d.parquet", "d.jsonl"))
    assert from_parquet[0].splits["train"].counts == from_lines[0].splits["train"].counts
    assert (from_parquet[3] / STORE_NAME).read_bytes() == image


def turned():
    image, exif = Image.new("RGB", (4, 2), "red"), Image.Exif()
    exif[0x0112] = 6
    return encoded(image, exif=exif)


@pytest.mark.parametrize(
    ("content", "size", "colour"),
    [
        (turned(), (2, 4), (255, 0, 0)),
        (encoded(Image.new("RGBA", (4, 2), (0, 0, 0, 0))), (4, 2), (255, 255, 255)),
        (encoded(Image.new("I;16", (4, 2), 128 * 257)), (4, 2), (128, 128, 128)),
        (encoded(Image.new("RGB", (4, 2), "blue").quantize(), "GIF"), (4, 2), (0, 0, 255)),
        (encoded(Image.new("RGB", (4, 2), "blue"), "WEBP", lossless=True), (4, 2), (0, 0, 255)),
        (encoded(Image.new("CMYK", (4, 2), (255, 0, 0, 0)), "TIFF"), (4, 2), (0, 255, 255)),
    ],
    ids=["turned", "transparent", "16-bit", "palette", "WebP", "CMYK"],
)
def test_images_decode_as_a_person_sees_them(tmp_path, content, size, colour):
    (tmp_path / "a").write_bytes(content)
    _, (pair,), _, folder = stage(write_lines(tmp_path / "d.jsonl", [PLAIN | {"image": "a"}]))
    image = load_image(folder / STORE_NAME, pair.images[0])
    assert image.size == (pair.images[0].width, pair.images[0].height) == size
    assert image.getpixel((0, 0)) == colour


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_as_pillow_turns_it(tmp_path, format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = encoded(Image.effect_noise((6, 4), 50).convert("RGB"), format, exif=exif)
    with (tmp_path / "store").open("wb") as store:
        stored = ImageStoreWriter(store).add(image, DataFile("d", tmp_path / "d"))
    found, expected = load_image(tmp_path / "store", stored), ImageOps.exif_transpose(Image.open(io.BytesIO(image)))
    assert (found.size, found.tobytes()) == (expected.size, expected.tobytes())
    assert (stored.width, stored.height) == expected.size


def test_a_sloppy_exif_tag_does_not_make_an_image_unreadable():
    orientation, resolution_as_text = struct.pack("<HHII", 274, 3, 1, 6), struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + orientation + resolution_as_text + bytes(4)
    assert decode_image(encoded(Image.new("RGB", (4, 2)), "JPEG", exif=exif)).size == (2, 4)


def test_held_out_rows_share_no_image_and_no_prompt_with_training(tmp_path):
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


def test_rows_that_share_any_image_stay_on_one_side(tmp_path):
    for shade in range(30):
        Image.new("L", (2, 2), shade).save(tmp_path / f"{shade}.png")
    rows = [PLAIN | {"images": [f"{at}.png", f"{at + 1}.png"]} for at in range(30) if at % 3 < 2]
    _, train, held_out, _ = stage(write_lines(tmp_path / "d.jsonl", rows), "data.eval_fraction=0.45")
    images = [{image for row in side for image in row.images} for side in (train, held_out)]
    assert (len(train), len(held_out)) == (10, 10) and not images[0] & images[1]


def said(turns):
    return [(turn.role, *turn.parts) for turn in turns]


def messages(*turns, keys=("role", "content")):
    return [dict(zip(keys, turn, strict=True)) for turn in turns]


TALK = [("system", "S"), ("user", "Q1"), ("assistant", "A1"), ("user", "Q2")]
SHARE_GPT = [("human", "Q1"), ("gpt", "A1"), ("human", "Q2")]
ANSWERS = {"chosen": "good", "rejected": "bad"}
TRANSCRIPT = "\n\nHuman: Q1\n\nAssistant: A1\n\nHuman: Q2\n\nAssistant:"


@pytest.mark.parametrize(
    ("schema", "row"),
    [
        ("plain", {"prompt": messages(*TALK), **ANSWERS}),
        ("TRL", {"prompt": messages(*TALK)} | {side: messages(("assistant", text)) for side, text in ANSWERS.items()}),
        ("TRL", {side: messages(*TALK, ("assistant", text)) for side, text in ANSWERS.items()}),
        ("TRL", {"prompt": "Q1"} | {side: messages(*TALK, ("assistant", text)) for side, text in ANSWERS.items()}),
        (
            "TRL",
            {"prompt": messages(*TALK)}
            | {side: messages(TALK[-1], ("assistant", text)) for side, text in ANSWERS.items()},
        ),
        ("hh-rlhf", {"system_prompt": "S"} | {side: f"{TRANSCRIPT} {text}" for side, text in ANSWERS.items()}),
        ("hh-rlhf", {"system": "S", "prompt": TRANSCRIPT} | {side: f" {text}" for side, text in ANSWERS.items()}),
        (
            "LLaMA-Factory",
            {"system": "S", "conversations": messages(*SHARE_GPT, keys=("from", "value"))}
            | {side: {"from": "gpt", "value": text} for side, text in ANSWERS.items()},
        ),
        ("LLaMA-Factory", {"system": "S", "history": [["Q1", "A1"]], "instruction": "Q2", "input": "", **ANSWERS}),
        (
            "align-anything",
            {"question": messages(*TALK), "response_1": "bad", "response_2": "good", "overall_response": 2},
        ),
        ("list", {"prompt": messages(*TALK), "responses": ["bad", "good"], "ranks": [2, 1]}),
        ("list", {"prompt": messages(*TALK), "responses": [{"text": "bad", "score": 1}, {"text": "good", "score": 7}]}),
        ("ranked list", {"prompt": messages(*TALK), "ranked_responses": ["good", "bad"]}),
    ],
)
def test_one_conversation_reads_the_same_in_every_schema(tmp_path, schema, row):
    staged, (sample,), _, _ = stage(write_lines(tmp_path / "d.jsonl", [row]))
    assert staged.schemas == [schema] and said(sample.prompt) == TALK
    assert list(map(said, sample.responses)) == [[("assistant", "good")], [("assistant", "bad")]]


def test_a_marker_of_the_one_who_speaks_is_part_of_the_response(tmp_path):
    row = {"chosen": f"{TRANSCRIPT} one\n\nAssistant: two", "rejected": TRANSCRIPT}
    assert texts(stage(write_lines(tmp_path / "d.jsonl", [row]))[1][0]) == ("Q2", "one\n\nAssistant: two", "")


def test_whole_texts_are_read_only_where_no_column_could_be_the_prompt(tmp_path):
    (sample,) = stage(write_lines(tmp_path / "d.jsonl", [ANSWERS]))[1]
    assert (sample.prompt, said(sample.responses[0])) == ((), [("text", "good")])
    with refused("no_prompt", "row 2"):
        stage(write_lines(tmp_path / "d.jsonl", [PLAIN, ANSWERS]))


def test_a_rated_list_is_one_group_with_its_ties(tmp_path):
    row = {"prompt": "Q", "responses": list("abcd"), "ratings": [2, 5, "2", 0.5], "is_safe": [1, "yes", True, "No"]}
    path = write_lines(tmp_path / "d.jsonl", [row])
    (helpful,), (harmful,) = (stage(path, kind=kind)[1] for kind in ("rm", "cm"))
    assert (texts(helpful), helpful.labels.ranks) == (("Q", *"bacd"), (0, 1, 1, 2))
    assert helpful.labels.comparisons() == [(0, 1), (0, 2), (0, 3), (1, 3), (2, 3)]
    assert (texts(harmful), harmful.labels.harm) == (("Q", *"dacb"), (1, -1, -1, -1))
    assert texts(stage(path, kind="sft")[1][0]) == ("Q", "b")


def test_none_one_and_several_images_mix_and_keep_their_places(tmp_path):
    red, blue = (encoded(Image.new("RGB", (4, 4), colour)) for colour in ("red", "blue"))
    (tmp_path / "red.png").write_bytes(red)
    uri = f"data:image/png;base64,{base64.b64encode(blue).decode()}"
    parts = [{"type": "text", "text": "this"}, {"type": "image"}, {"type": "text", "text": "or"}, {"type": "image"}]
    inline = [{"type": "image_url", "image_url": {"url": uri}}, {"type": "text", "text": "Q"}]
    rows = [
        PLAIN | {"prompt": "the <image> tag", "images": []},
        PLAIN | {"image": uri, "chosen": "an <image>"},
        {side: messages(("user", inline), ("assistant", text)) for side, text in ANSWERS.items()},
        PLAIN | {"prompt": "this <image> or <image>", "images": ["red.png", uri]},
        PLAIN | {"prompt": messages(("user", parts)), "images": [{"path": "red.png"}, uri]},
    ]
    _, samples, _, folder = stage(write_lines(tmp_path / "d.jsonl", rows))
    several = ("this", None, "or", None)
    assert [each.prompt[0].parts for each in samples] == [
        ("the <image> tag",),
        (None, "Q"),
        (None, "Q"),
        several,
        several,
    ]
    colours = [
        [load_image(folder / STORE_NAME, image).getpixel((0, 0))[0] for image in each.images] for each in samples
    ]
    assert colours == [[], [0], [0], [255, 0], [255, 0]] and texts(samples[1])[1] == "an <image>"


@pytest.mark.parametrize(
    ("row", "prompt", "response"),
    [
        ({"messages": messages(*TALK, ("assistant", "A2"))}, TALK[:2], [*TALK[2:], ("assistant", "A2")]),
        ({"prompt": "Q", "completion": "A"}, [("user", "Q")], [("assistant", "A")]),
        (
            {"instruction": "Q", "input": "more", "output": "A", "text": "all"},
            [("user", "Q\nmore")],
            [("assistant", "A")],
        ),
        ({"text": "all"}, [], [("text", "all")]),
        (
            {key: value for key, value in PKU.items() if key != "better_response_id"},
            [("user", "Q")],
            [("assistant", "zero")],
        ),
    ],
)
def test_each_form_of_sft_data(tmp_path, row, prompt, response):
    (sample,) = stage(write_lines(tmp_path / "d.jsonl", [row]), kind="sft")[1]
    assert (said(sample.prompt), list(map(said, sample.responses))) == (prompt, [response])


@pytest.mark.parametrize(
    ("name", "kind", "rows", "images"),
    [
        ("pku-safety/train.jsonl", "cm", 2360, 0),
        ("pku-native/train.json", "rm", 32, 0),
        ("hh-harmless/test.jsonl.gz", "rm", 2312, 0),
        ("photo-descriptions/pairs.jsonl", "rm", 489, 18),
    ],
)
def test_the_public_sets_are_read_whole(shared_data, name, kind, rows, images):
    split = stage(shared_data / name, kind=kind)[0].splits["train"]
    assert (split.counts.read, split.counts.images, split.balance.pairs) == (rows, images, rows)
