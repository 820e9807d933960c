"""The values of --runtime. This module imports no runtime, so that the command line starts quickly."""

from typing import Literal

RuntimeChoice = Literal["auto", "docker", "venv"]
CHOICE_HELP = "auto uses docker if it can, and otherwise says why it uses venv."
