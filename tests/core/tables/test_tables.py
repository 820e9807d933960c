"""Headers and quotes in CSV and TSV files."""

import csv
import io

import pytest

from core.tables.text import BLOCK
from tests.support.errors import refused
from tests.support.records import read

PAIRS = "prompt,chosen,rejected\nQ1,good,bad\n"
FIRST, SECOND = ({"prompt": prompt, "chosen": "good", "rejected": "bad"} for prompt in ("Q1", "Q2"))
HEADER_IN_CELL = (
    'prompt,response\nSay hello,Hello.\n"Make a header with these names:\nquestion, answer, category\n'
    'thanks","Here it is."\nName a colour,Red.\nCount to two,"One, two."\n'
)
JOINED = PAIRS + "prompt,rejected,chosen\nQ2,bad,good\n"
SWALLOWED = (
    'prompt\tchosen\trejected\nQuote him\tHe was brief\t"I came, I saw\nHow tall?\tSix feet\tAbout 72"\nHi\tHi\tBye\n'
)


def values(records):
    return [tuple(record.values()) for record in records]


@pytest.mark.parametrize("delimiter", ",\t;|")
@pytest.mark.parametrize("inner", ",\t;|")
def test_a_line_in_a_quoted_cell_is_never_the_header(tmp_path, delimiter, inner):
    cell = f"Use these:\n{inner.join(('question', 'answer', 'category', 'text'))}\nthanks"
    rows = [("ask", "reply"), (cell, "Here."), ("Hi", "Hello")]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    assert read(tmp_path / "d.csv", text.getvalue()) == [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


@pytest.mark.parametrize(
    ("text", "columns", "count"),
    [
        (HEADER_IN_CELL, ["prompt", "response"], 4),
        ("prompt,good,bad\nWhich word is it?,answer,text\nQ,a,b\n", ["prompt", "good", "bad"], 2),
        ("ask,good,bad\nQ,a,b\nName it,text,word\n", ["ask", "good", "bad"], 2),
        ("prompt;reply\nquestion,answer,text;Three words\n", ["prompt", "reply"], 1),
        ("chosen,rejected,ann,bob\nIt is red.,No,chosen,rejected\n", ["chosen", "rejected", "ann", "bob"], 1),
        ("prompt\nFix this; text\nSay hello\n", ["prompt"], 2),
        ("prompt\nSay hello\nFix this; text\nAnd; this\n", ["prompt"], 3),
        ("Prompt\n" + PAIRS, list(FIRST), 1),
        ('"Draft\n' + PAIRS + 'Q2,"a, b",c\n', list(FIRST), 2),
        ('"Notes:\nquestion,answer,text,input\n",,\n' + PAIRS, list(FIRST), 1),
        ("Category,Safety\nDate,2026\n" + PAIRS, list(FIRST), 1),
        ("Author,Ann\nDate,2026\n\nprompt,response\nQ,a\n", ["prompt", "response"], 1),
        ("Input,Output,\n" + PAIRS, list(FIRST), 1),
        ('prompt,"Which is\nbetter?"\nQ,a\n', ["prompt", "Which is\nbetter?"], 1),
        ("\n" * 40 + PAIRS, list(FIRST), 1),
    ],
)
def test_the_header_is_told_from_titles_and_rows(tmp_path, text, columns, count):
    assert [list(record) for record in read(tmp_path / "d.csv", text)] == [columns] * count


@pytest.mark.parametrize(("title", "count"), [("My data\n\n", 0), ("Author,Ann\n", 1)])
def test_a_skipped_line_that_could_be_a_row_is_reported(tmp_path, title, count):
    notes = []
    assert read(tmp_path / "d.csv", title + PAIRS, warn=notes.append) == [FIRST]
    assert notes == ["d.csv, line 2: this is taken for the header, and all above it is skipped."] * count


@pytest.mark.parametrize(
    ("later", "extra", "is_reported"),
    [
        ("prompt,rejected,chosen\nQ2,bad,good", {}, True),
        ("\ufeffRejected, PROMPT ,Chosen\nbad,Q2,good", {}, True),
        ('\ufeff"chosen","rejected","prompt"\n"good","bad","Q2"', {}, True),
        (",category,prompt,rejected,chosen\n0,art,Q2,bad,good", {"category": "art"}, True),
        ("\ufeffPrompt,Chosen,Rejected\nQ2,good,bad", {}, False),
    ],
)
def test_a_later_header_with_all_the_names_is_followed(tmp_path, later, extra, is_reported):
    notes = []
    assert read(tmp_path / "d.csv", f"{PAIRS}{later}\n{PAIRS}", warn=notes.append) == [FIRST, SECOND | extra, FIRST]
    assert [note.startswith("d.csv, line 3: this is another header") for note in notes] == [True] * is_reported


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (PAIRS + "question,rejected,chosen\n", 3),
        (PAIRS + '\n\r\n,,\n"a\n\nb",c,d\nmy query,rejected,chosen\n', 9),
        (PAIRS + "question,answer,id\n", 3),
        (PAIRS + "prompt,rejected\n", 3),
        (PAIRS.rstrip() + "prompt,rejected,chosen\n", 2),
        ("id,topic,prompt,response\n1,a,Q,b\nmy key,my topic,response,prompt\n", 3),
        ("ask,reply\nHi,Hello\nquestion,answer\n", 3),
    ],
)
def test_a_row_that_may_be_another_header_is_refused_by_line(tmp_path, text, line):
    with refused("another_header", f"line {line}", "JSON Lines"):
        read(tmp_path / "d.csv", text)


@pytest.mark.parametrize(
    ("text", "quote"),
    [
        (SWALLOWED, '"I came, I saw'),
        (SWALLOWED.replace("\n", "\r\n"), '"I came, I saw'),
        ('prompt,chosen,rejected\nQ,a,"I came\n\nQ,b,c\nQ,d,72"\n', '"I came'),
        ('prompt,chosen,category\nQ,"I came,b\nQ,d,72"\nQ,"a, b",c\n', '"I came,b'),
    ],
)
def test_a_quote_that_swallows_rows_is_refused(tmp_path, text, quote):
    with refused("quote_joins_rows", f"'{quote}'", "lines 2 to"):
        read(tmp_path / "d.csv", text)


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        ('prompt,response\nQ,"a\nb,c"\nQ,"x, y"\n', "a\nb,c"),
        ('prompt,response\nQ,"a\nb,c"\nQ,"say ""x"""\n', "a\nb,c"),
        ('prompt,response\nQ,"a\nb,c"\nQ,"x\ny"\n', "a\nb,c"),
        ('"prompt","response"\n"Q","a\nb,c"\n', "a\nb,c"),
        ('prompt,response\r\nQ,"a\nb,c"\r\n', "a\nb,c"),
        ('prompt,response\nQ,"Roses are red\nand so, too, no"\nQ,"a\nb, c"\n', "Roses are red\nand so, too, no"),
        ('prompt,response\nQ,"a\nb, c"\n', "a\nb, c"),
    ],
)
def test_such_a_cell_is_only_reported_if_the_file_shows_that_it_is_quoted(tmp_path, text, cell):
    notes = []
    assert read(tmp_path / "d.csv", text, warn=notes.append)[0] == {"prompt": "Q", "response": cell}
    assert len(notes) == 1 and notes[0].startswith("d.csv, line ") and "read as one row" in notes[0]


def test_a_quoted_tsv_is_not_taken_for_an_unquoted_one(tmp_path):
    row = 'Q\t"say ""{}"""\n'.format("x" * 1000)
    text = "prompt\tresponse\n" + row * (BLOCK // 1000)
    assert set(values(read(tmp_path / "long.tsv", text))) == {("Q", 'say "{}"'.format("x" * 1000))}
    with refused("unpaired_quotes", "line 4"):
        read(tmp_path / "damaged.tsv", "prompt\tresponse\n" + row * 2 + row[:-2])


def test_spaces_after_delimiters_are_dropped_though_none_comes_before_a_quote(tmp_path):
    assert values(read(tmp_path / "d.csv", 'prompt, chosen, rejected\nQ,"a,b", c\n')) == [("Q", "a,b", "c")]
    assert values(read(tmp_path / "d.csv", "prompt, chosen, rejected\nQ,a, c\n")) == [("Q", "a", " c")]


def test_a_table_of_one_column_keeps_its_text(tmp_path):
    assert values(read(tmp_path / "d.tsv", 'prompt\n a, b\n"c\nd"\n')) == [(" a, b",), ("c\nd",)]
