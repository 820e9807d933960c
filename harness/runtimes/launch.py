"""One stage of the trainer, as a runtime is asked to start it.

Reference: environment > Other programs' variables

No runtime passes on your environment variables, except `NCCL_*` and `TORCH_NCCL_*` to a trainer on GPUs, and
`GLOO_SOCKET_IFNAME` across nodes. `venv` also passes on `PATH` and `LD_LIBRARY_PATH`. Variables such as
`APPTAINER_BIND` and `APPTAINERENV_*` are ignored, and so are the bind paths in apptainer.conf.

So the usual workarounds work, such as `NCCL_P2P_DISABLE=1`, `NCCL_IB_DISABLE=1` and `NCCL_CUMEM_ENABLE=0`. The settings
that choose the order of NCCL's sums are withheld, since they would change the bits: the algorithm, the protocol, the
numbers of channels and threads, the sizes of buffers and chunks, CollNet, tuners, and the configuration and graph
files. `NCCL_NVLS_ENABLE` is always 0 unless `compute.deterministic=false`. A single node always uses the loopback
interface.
"""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from core.stored.run_folder import RunFolder
from harness.host.paths import Stack

RUN, INPUTS, SOURCE = Path("/scorewright/run"), Path("/scorewright/inputs"), Path("/opt/scorewright")
"""Where a container sees the host's files."""
INFINIBAND = Path("/dev/infiniband")
NETWORK_SETTINGS = ("GLOO_SOCKET_IFNAME",)
GPU_SETTINGS = ("NCCL_", "TORCH_NCCL_")
WITHHELD = re.compile(
    r"NCCL_(ALGO|PROTO|COLLNET_\w+|TUNER_\w+|(CONF|GRAPH)_FILE|THREAD_THRESHOLDS"
    r"|(\w+_)?(NCHANNELS|NRINGS|CTAS|NTHREADS|BUFFSIZE|CHUNKSIZE|CHUNK_SIZE))"
)
"""These choose the order of NCCL's sums, and so the bits."""


@dataclass(frozen=True)
class Launch:
    stage: str
    run: RunFolder
    inputs: dict[str, Path]
    """The paths that the trainer may read, by their names in its inputs folder."""
    gpu_uuids: list[str] = field(default_factory=list)
    lock_descriptors: tuple[int, ...] = ()
    needs_network: bool = False
    published: tuple[str, int] | None = None
    """For a server, the host address and port that it is published on."""

    def arguments(self, run: Path, inputs: Path, source: Path, stack: Stack) -> list[str]:
        """Returns the interpreter's arguments, given the paths at which the trainer sees these three folders."""
        lock = source / "pins" / stack.lock_name
        return ["-u", "-m", "trainer", self.stage, *map(str, (run, self.run.node, self.run.attempt, inputs, lock))]

    def environment(self, home: Path, source: Path) -> dict[str, str]:
        """Returns the trainer's environment variables.

        Only the host's NCCL and Gloo settings are inherited: the rest may hold access tokens or change the results.
        """
        passed_on = (NETWORK_SETTINGS if self.needs_network else ()) + (GPU_SETTINGS if self.gpu_uuids else ())
        names = [name for name in os.environ if name.startswith(passed_on) and not WITHHELD.fullmatch(name)]
        return {name: os.environ[name] for name in names} | {
            "HOME": str(home),
            "USER": "scorewright",
            "LANG": "C.UTF-8",
            "PYTHONPATH": str(source),
            "PYTHONSAFEPATH": "1",
            "HF_HUB_OFFLINE": "1",
            "USE_HUB_KERNELS": "0",  # transformers 5 could otherwise load code from the hub
            "TORCHINDUCTOR_CACHE_DIR": str(home / "inductor"),
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            "CUDA_VISIBLE_DEVICES": ",".join(self.gpu_uuids),
        }


@dataclass(frozen=True)
class Bind:
    source: Path
    target: Path
    is_writable: bool = False


def binds_of(launch: Launch, source: Path | None) -> list[Bind]:
    """Returns the run folder, then the read-only inputs. `source` is None if the image's own source is to run."""
    root = launch.run.root.resolve()
    read_only = {INPUTS / name: path for name, path in launch.inputs.items()} | ({SOURCE: source} if source else {})
    # Bind resolved paths, because a hub snapshot consists of symlinks into another folder.
    real = {target: path.resolve() for target, path in read_only.items()}
    # What lies inside the run folder must not be writable through that folder either.
    real |= {RUN / path.relative_to(root): path for path in real.values() if path.is_relative_to(root)}
    return [Bind(root, RUN, is_writable=True), *(Bind(real[target], target) for target in sorted(real))]
