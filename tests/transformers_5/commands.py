"""Runs the command as a user does, from the first venv. It finds this one beside it."""

import sys
from functools import partial

from tests.support import command

HOST = [f"{sys.prefix.removesuffix('-5')}/bin/python", *command.COMMAND[1:]]
scorewright, start = partial(command.scorewright, command=HOST), partial(command.start, command=HOST)
