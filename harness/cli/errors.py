"""The one place where an error becomes a message and an exit code."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from core.base.errors import Interrupted, ScorewrightError, explain
from harness.report.terminal import CLOSED_PIPE_EXIT, discard, echo_error, echo_json


@contextmanager
def reporting_errors(as_json: bool = False) -> Iterator[dict[str, Any]]:
    """Prints an expected error and exits with its code. Yields a dict of extra keys for the error's JSON output."""
    document: dict[str, Any] = {}
    try:
        yield document
    except BrokenPipeError:  # not 1, which means a failed run or a difference
        for stream in (sys.stdout, sys.stderr):
            discard(stream)
        raise SystemExit(CLOSED_PIPE_EXIT) from None
    except (ScorewrightError, OSError, KeyboardInterrupt) as raised:
        error = (
            Interrupted("interrupted.", cause="interrupted")
            if isinstance(raised, KeyboardInterrupt)
            else explain(raised)
        )
        echo_error(error)
        if as_json:
            echo_json(document | {"error": error.problem, "cause": error.cause})
        raise SystemExit(error.exit_code) from None
