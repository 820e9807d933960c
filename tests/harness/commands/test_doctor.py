"""`scorewright doctor`."""

import json
import sys
from pathlib import Path

from tests.support.command import scorewright


def test_doctor_checks_each_part_and_fails_on_a_real_problem(nvml):
    findings = json.loads(scorewright("doctor", "--json", env=nvml.has({})).stdout)
    states = {each["check"]: each["state"] for each in findings}
    assert states.pop("apptainer") in ("ok", "note")
    assert states.pop("venv-5") == ("ok" if Path(f"{sys.prefix}-5").is_dir() else "note")
    assert states == {
        **dict.fromkeys(("driver", "venv", "disk", "pins"), "ok"),
        **dict.fromkeys(("engine", "toolkit", "image", "sif"), "note"),
    }
    assert "too old" in scorewright("doctor", env=nvml.has({}, driver="470.1"), expect=3).stdout
