"""For columns that fit no layout: names the nearest, and writes a mapping to start from."""

from difflib import SequenceMatcher

from core.data.layouts.binding import Columns
from core.data.layouts.catalog import COMPARES, alternatives, built_in_layouts, reserved_names
from core.data.layouts.mapping import RENAME_ADVICE, setting
from core.data.problems import NoLayout

OFFERED = (
    "response_1 and response_2; response_0 and response_1; response_a and response_b; chosen and rejected; responses"
)
TEMPLATES = {
    "plain": ("chosen", "rejected"),
    "A and B": ("response_a", "response_b", "winner"),
    "list": ("responses", "scores"),
    "rated responses": ("response", "rating"),
    "unpaired safety": ("response", "safety"),
    "prompt and response": ("response",),
    "messages": ("messages",),
}
"""The layouts that a mapping is best written for, with the fields that each needs beside the prompt."""
SYNONYMS = {
    "prompt": ("query", "problem", "request", "task", "user"),
    "response": ("reply", "solution", "target", "assistant"),
    "messages": ("conversation", "dialogue", "dialog", "chat", "turns"),
    "responses": ("answers", "candidates", "generations", "outputs"),
    "chosen": ("accepted", "good", "positive", "preferred_answer", "better_answer"),
    "rejected": ("bad", "negative", "worse"),
    "response_a": ("left", "first", "text_a", "a"),
    "response_b": ("right", "second", "text_b", "b"),
    "safety": ("verdict", "flag", "harm", "moderation"),
    "winner": ("verdict", "pick", "judgment", "vote"),
}
SAFE_TO_GUESS = ("prompt", "response", "messages", "responses")
"""A wrong guess at any other field could reverse the preferences, so the user must fill those in."""
USUAL = {"rm": "plain", "dpo": "plain", "cm": "unpaired safety"}
ALIKE = 0.75


def no_layout_fits(columns: Columns) -> NoLayout:
    offered = OFFERED + ("; response with a label" if columns.purpose in COMPARES else "; response; messages; text")
    problem = f"expected one of these: {offered}. {columns.described}"
    if not columns.wants_advice:
        return NoLayout(None, f"{problem} {RENAME_ADVICE}")
    layouts = built_in_layouts()
    suitable = [name for name in TEMPLATES if columns.purpose in (layouts[name].kinds or (columns.purpose,))]
    matches = {name: {field: _closest(field, name, columns) for field in TEMPLATES[name]} for name in suitable}

    def nearness(name: str) -> tuple[float, bool]:
        found = {column: each for each, column in matches[name].values() if each >= ALIKE}  # a column fills one field
        lacking = len(matches[name]) - len(found)
        return sum(found.values()) - 0.4 * lacking, name == USUAL.get(columns.purpose, "prompt and response")

    nearest = max(suitable, key=nearness)
    fields = ({} if nearest == "messages" else {"prompt": _closest("prompt", nearest, columns)}) | matches[nearest]
    words = [
        setting(f"columns.{field}", column if likeness >= ALIKE and field in SAFE_TO_GUESS else "COLUMN")
        for field, (likeness, column) in fields.items()
        if columns.names.keys().isdisjoint(alternatives(layouts[nearest], field))
    ]
    words += [setting("values.winner", "{LABEL: a, LABEL: b}")] if nearest == "A and B" else []
    words = words or [setting("layout", nearest)]
    more = "A COLUMN may be a JMESPath expression, and docs/layouts.md has the other fields."
    return NoLayout(
        None, f"{problem}\nThe nearest layout is {nearest}. Start from this mapping:\n  {' '.join(words)}\n{more}"
    )


def _closest(field: str, layout: str, columns: Columns) -> tuple[float, str]:
    """Returns the column whose name is most like the field's, with their likeness from 0 to 1."""
    own = alternatives(built_in_layouts()[layout], field)
    free = [name for name in columns.names if name in own or name not in reserved_names()]
    words = (*own, *SYNONYMS.get(field, ()))
    scored = (
        (
            max(0.8 if word in name.split("_") else 0, SequenceMatcher(None, word, name[:80]).ratio()),
            columns.names[name].shown,
        )
        for name in free[:200]
        for word in words
    )
    return max(scored, key=lambda each: each[0], default=(0.0, ""))
