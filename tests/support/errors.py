"""Asserts why something was refused, and where, whatever the sentence."""

import json
from contextlib import contextmanager

import pytest

from core.base.errors import BadInput


@contextmanager
def refused(cause, *places, kind=BadInput):
    """`places` are what the message or its hint must name: a key, a file, a row, a column or a value."""
    with pytest.raises(kind) as raised:
        yield raised
    error = raised.value
    said = f"{error}\n{getattr(error, 'hint', '')}"
    assert (getattr(error, "fault", None) or error.cause) == cause, said
    assert [place for place in places if place not in said] == [], said


def assert_refused(done, cause, *places):
    """The same for a command that was run with --json."""
    assert json.loads(done.stdout)["cause"] == cause, done.stderr
    assert [place for place in places if place not in done.stderr] == [], done.stderr
