"""The values of --runtime. This module imports no runtime, so that the command line starts quickly."""

from typing import Literal

RuntimeChoice = Literal["auto", "docker", "apptainer", "venv"]
ImageChoice = Literal["docker", "apptainer"]
BundleChoice = Literal["venv", "docker", "apptainer"]
CHOICE_HELP = "auto uses docker if it can, and otherwise says why it uses venv. It never chooses apptainer."
