"""The entry point of a run's detached supervisor: `python -m harness.supervisor RUN NODE ATTEMPT`."""

import sys
from pathlib import Path

from core.protocol.run_folder import RunFolder
from harness.host.folder_handle import via_descriptor
from harness.training.supervisor import supervise

if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # tensorboardX would import it wherever it is installed
    supervise(via_descriptor(RunFolder(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))))
