"""A small YAML text that stands for a huge one is refused wherever YAML is read, and honest anchors work."""

import pytest
import yaml

from core.recipe.loading import override_recipe
from core.recipe.schema import Recipe
from core.recipe.yaml_text import parse_yaml
from tests.support.calling import call
from tests.support.errors import assert_refused, refused


def doubling(entry, brackets, levels=9):
    """The entries of a mapping, each of which holds the one before it ten times."""
    lines = ["a0: &a0 [x]"]
    for level in range(1, levels):
        inner = ", ".join(entry.format(index=index, alias=f"*a{level - 1}") for index in range(10))
        lines.append(f"a{level}: &a{level} {brackets[0]}{inner}{brackets[1]}")
    return lines


BOMBS = {
    "mappings": doubling("k{index}: {alias}", "{}"),
    "lists": doubling("{alias}", "[]"),
    "a list as a key": [*doubling("{alias}", "[]"), "? *a8 : x"],
    "merges": doubling("k{index}: {{<<: {alias}}}", "{}"),
    "a list inside itself": ["a: &a [*a]"],
    "a key inside itself": ["a: &a {? *a : x}"],
    "one long text": [f"a: &a {'x' * 10_000}", f"b: [{', '.join(['*a'] * 2000)}]"],
    "one long key": [f"? {'x' * 10_000} : {{{', '.join(f'k{index}: x' for index in range(2000))}}}"],
}


@pytest.mark.parametrize("name", BOMBS)
def test_it_is_refused_as_a_recipe_a_layout_and_a_value(tmp_path, name):
    text, path = f"{{{', '.join(BOMBS[name])}}}", tmp_path / "bomb.yaml"
    path.write_text(text)
    assert_refused(call("plan", "rm", "--recipe", path, "--json", expect=[2]), "yaml_too_large", "bomb.yaml")
    for override in (f"data.layout={path}", f"data.values={text}"):
        with refused("yaml_too_large"):
            override_recipe(Recipe(), [override])


def test_honest_anchors_read_as_in_any_yaml():
    table = ", ".join(f"label{index}: a" for index in range(100))
    text = f"table: &table {{{table}}}\nname: &name x\n" + "".join(f"set{at}: [*table, *name]\n" for at in range(20))
    assert parse_yaml(text, "recipe") == yaml.safe_load(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("text", "line", "slip"),
    [
        ("```yaml\nextends: tiny\n```\n", 1, "Markdown"),
        ("extends: tiny\ntrain:\n\tepochs: 2\n", 3, "tabs"),
        ("extends:\xa0tiny\n# a note\ntrain:\n  epochs: 2\n", 1, "no-break spaces"),
    ],
)
def test_a_slip_is_named_on_its_own_line(tmp_path, text, line, slip, encoding):
    (path := tmp_path / "r.yaml").write_text(text, encoding)
    assert_refused(
        call("plan", "rm", "--recipe", path, "--json", expect=[2]), "not_yaml", f"r.yaml, line {line}:", slip
    )
