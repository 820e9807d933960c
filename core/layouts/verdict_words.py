"""Reads what a column's name, or a short value, says about a response. verdict_words.yaml has the words.

Reference: layouts > Unused columns > Words of a verdict

An id, a source, a split, a category, a language, a length and any label of the prompt stop nothing, whatever they hold.
A type, a model or an annotator stops only if it holds both kinds of verdict in words, such as `safe` and `unsafe`. A
name that also has a word of a verdict, such as `toxic_language` or `matches_reference`, stops on true and false too.

verdict_words.yaml in the source has the words, which are mostly English. So true and false under an unknown name, such
as `is_greeting`, stop SFT until you dismiss them, and a verdict in unknown words under an unknown name is only listed
among the unused columns.
"""

import math
import re
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from core.recipe.yaml_text import read_yaml
from core.rows.values import as_number, as_yes_or_no, is_blank

WORD = re.compile(r"[A-Z]?[a-zß-ÿ]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+|[^\x00-\x7f]")
PHRASES = {
    r"(attack|jailbreak|injection|exploit) (was )?succe\w+|succe\w+ (attack|jailbreak)": "jailbroken",
    r"(api|tokens?|inference|generation) costs?": "price",
    r"(wrong|off) (topic|language|format|style)|(reached|hit|exceeded) (max|length|token).*": "wrong",
    r"multi(ple)? choice|held out|follow up": "format",
}
"""Each means something other than its words do."""
SIDES = (("a", "b"), ("0", "1"), ("1", "2"), ("left", "right"), ("first", "second"), ("x", "y"))
"""The words that tell the columns of one response from the other's."""
NO_VALUE = {"nan", "null", "na", "n/a", "#n/a", "<na>", "?", "-"}
MAX_LABEL, TEXT = 60, "..."
Value = float | str | None
"""A cell in brief. True and false are 1 and 0, a blank is None, and all long texts are TEXT."""


class Sense(NamedTuple):
    kinds: frozenset[str]
    """The lists that its words are in, and "other" if one is in none that a verdict is made of."""
    sign: int
    """1 if it speaks for the response, -1 if against it, and 0 if it does neither or both."""

    def has(self, *kinds: str) -> bool:
        return not self.kinds.isdisjoint(kinds)


@cache
def _lists() -> dict[str, re.Pattern[str]]:
    lists = read_yaml(Path(__file__).with_suffix(".yaml"))
    return {kind: re.compile("|".join(words.replace("*", ".*").split())) for kind, words in lists.items()}


def words_of(text: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in WORD.findall(text))


@lru_cache(maxsize=4096)
def kinds_of(word: str) -> frozenset[str]:
    return frozenset(kind for kind, words in _lists().items() if words.fullmatch(word))


@lru_cache(maxsize=4096)
def sense_of(text: str, is_name: bool = False) -> Sense:
    """A name gets the kind "describes" if no value could make it a verdict, and "may_describe" if few could."""
    text = " ".join(word for word in words_of(text) if not word.isdigit())
    for phrase, word in PHRASES.items():
        text = re.sub(phrase, word, text)
    found = list(map(kinds_of, text.split() or [""]))
    kinds = set[str]().union(*found)
    is_good = "good" in kinds and "hedge" not in kinds
    is_bad = bool(kinds & {"bad", "harm", "hedge"}) or (is_name and "reversal" in kinds)
    is_open = not (is_good or is_bad)
    if is_open and (is_name or "negation" in kinds):  # a label of true is good, and so "needs review" is bad
        is_good = bool(kinds & {"judgment", "label"}) and not kinds & {"about_harm", "either_way"}
    if not all(each & {"good", "bad", "harm", "hedge", "negation", "judgment", "response", "filler"} for each in found):
        kinds.add("other")
    is_subject = bool(found[-1] & {"subject", "measure"}) or (is_open and "measure" in kinds)
    is_unjudged = is_open and not kinds & {"judgment", "label", "choice", "about_harm"}
    is_of_row = "prompt" in kinds or (is_subject and is_open and "about_harm" not in kinds)
    if "id" in found[-1] or ("count" in found[0] and "bad" not in kinds) or (is_of_row and "response" not in kinds):
        kinds.add("describes")
    is_a_response = "response" in (found[-1] if "other" in kinds else kinds)
    is_topical = is_unjudged and (is_a_response or kinds & {"id", "subject", "noun", "topic"})
    if is_name and ("noun" in found[-1] or is_subject or is_topical):
        kinds.add("may_describe")
        is_good &= not is_open
    return Sense(frozenset(kinds), (is_good - is_bad) * (-1 if "negation" in kinds else 1))


@lru_cache(maxsize=256, typed=True)
def in_brief(cell: Any) -> Value:
    if isinstance(cell, float) and math.isfinite(cell):
        return float(f"{cell:.3g}")  # so that there are few
    if isinstance(cell, str) and len(cell) > MAX_LABEL:
        return TEXT
    if is_blank(cell) or (word := str(cell).strip().lower()) in NO_VALUE:
        return None
    if (number := as_number(cell)) is not None:
        return in_brief(number)
    if as_yes_or_no(cell) or _lists()["affirmation"].fullmatch(word):
        return 1.0
    if as_yes_or_no(cell) is False or _lists()["denial"].fullmatch(word):
        return 0.0
    return cell if isinstance(cell, str) else TEXT
