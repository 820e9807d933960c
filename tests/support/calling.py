"""Runs commands: in this process where no trainer starts, since hundreds of interpreters would take minutes."""

import json
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from io import StringIO
from typing import NamedTuple

import typer.main

from harness.cli.main import app
from tests.support.command import scorewright

VENV = ("--runtime", "venv")


class Outcome(NamedTuple):
    code: int
    stdout: str
    stderr: str


@cache
def command_tree():
    return typer.main.get_command(app)


def call(*arguments, expect=None):
    """Runs a command in this process. `expect` holds the exit codes that are allowed: by default, all."""
    code = 0
    with redirect_stdout(StringIO()) as stdout, redirect_stderr(StringIO()) as stderr:
        try:
            command_tree().main(list(map(str, arguments)), prog_name="scorewright")
        except SystemExit as ended:
            code = ended.code or 0
    assert expect is None or code in expect, f"exit {code}\n{stderr.getvalue()}"
    return Outcome(code, stdout.getvalue(), stderr.getvalue())


def call_json(*arguments, expect=(0,)):
    return json.loads(call(*arguments, "--json", expect=expect).stdout)


def launch_json(*arguments, **options):
    """Runs a command in a process of its own, and returns its JSON document."""
    return json.loads(scorewright(*arguments, "--json", **options).stdout)
