"""Finds the GPUs that are available to this user, picks some for a run, and reserves them by locking them.

Reference: environment > Variables > SCOREWRIGHT_LOCK_DIR

Where the GPU locks are stored, by default `/tmp/scorewright-gpu-locks`. All users of a host must use the same value.

A reservation is a kernel lock on a file there, named after the GPU's UUID. It works across users and never goes stale,
even after `kill -9`. If a supervisor is killed, a Docker container has no lock while it saves and stops. Users of the
same Docker engine still see that GPU as reserved, but other users see only its memory use.
"""

import fcntl
import os
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

from core.base.errors import BadInput, NoResources
from core.protocol.events import Waiting
from harness.launch.nvml import Gpu, GpuSurvey, describe_process, probe
from harness.report.reporter import EventReporter
from harness.report.terminal import plural
from harness.runtimes.registry import all_runtimes

POLL_SECONDS = 2.0


def lock_folder() -> Path:
    return Path(os.environ.get("SCOREWRIGHT_LOCK_DIR") or "/tmp/scorewright-gpu-locks")


def try_lock(uuid: str) -> int | None:
    """Locks a GPU and returns the lock's file descriptor, or None if another process holds the lock.

    The lock works across users. The trainer inherits it, and it is released when the last process that holds it exits.
    """
    descriptor = _open(uuid, create=True)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    with suppress(OSError):
        os.utime(descriptor)  # /tmp cleaners delete files by age
    return descriptor


def holder_of(uuid: str) -> str | None:
    if not os.path.lexists(lock_folder() / uuid):
        return None
    descriptor = _open(uuid, create=False)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return _describe_holder(os.fstat(descriptor).st_ino)
    finally:
        os.close(descriptor)
    return None


def _open(uuid: str, create: bool) -> int:
    path = lock_folder() / uuid
    try:
        if create:
            _create(path)
        # Read-only and without O_CREAT, which Linux refuses on another user's file in a sticky folder.
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        raise NoResources(
            f"the GPU lock {path} cannot be opened: {error.strerror}.",
            "Its folder needs mode 1777. Or set SCOREWRIGHT_LOCK_DIR to another folder, the same for all users.",
            cause="gpu_lock",
        ) from error


def _create(path: Path) -> None:
    # Clear the umask, so that the folder and file are open to other users from the moment they exist.
    umask = os.umask(0)
    try:
        path.parent.mkdir(mode=0o1777, exist_ok=True)
        with suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o666))
    finally:
        os.umask(umask)


def _describe_holder(inode: int) -> str:
    with suppress(OSError):
        for fields in map(str.split, Path("/proc/locks").read_text().splitlines()):
            if fields[1:4] == ["FLOCK", "ADVISORY", "WRITE"] and fields[5].endswith(f":{inode}"):
                return describe_process(int(fields[4]))
    return "another run"


def survey() -> GpuSurvey:
    """Lists the GPUs. One is idle only if NVML shows it so, and it is neither reserved nor hidden from this user."""
    found = probe()
    if not found.gpus:
        return found
    in_use = {uuid: holder for runtime in all_runtimes() for uuid, holder in runtime.gpus_in_use().items()}
    visible = visible_indices(found.gpus)
    return replace(found, gpus=[_judge(gpu, visible, in_use) for gpu in found.gpus])


def _judge(gpu: Gpu, visible: set[int], in_use: dict[str, str]) -> Gpu:
    if gpu.uuid and (holder := holder_of(gpu.uuid) or in_use.get(gpu.uuid)):
        return replace(gpu, state="busy", reason=f"reserved by {holder}")
    if gpu.index not in visible and gpu.state == "idle":
        return replace(gpu, state="unknown", reason="outside CUDA_VISIBLE_DEVICES, so it may be allocated to others")
    return gpu


def find_gpu(name: str, gpus: list[Gpu]) -> Gpu | None:
    """Finds a GPU by its nvidia-smi index, its UUID or a unique prefix of its UUID."""
    if name.isdecimal():
        matches = [gpu for gpu in gpus if gpu.index == int(name)]
    else:
        matches = [gpu for gpu in gpus if name.startswith("GPU-") and gpu.uuid and gpu.uuid.startswith(name)]
    return matches[0] if len(matches) == 1 else None


def visible_indices(gpus: list[Gpu]) -> set[int]:
    """Applies CUDA_VISIBLE_DEVICES, which NVML ignores. As in CUDA, the list ends at the first invalid entry."""
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    if names is None:
        # Slurm sets the variable in every job that was given GPUs.
        return set() if "SLURM_JOB_ID" in os.environ else {gpu.index for gpu in gpus}
    visible = set()
    for name in names.split(","):
        if (gpu := find_gpu(name.strip(), gpus)) is None:
            break
        visible.add(gpu.index)
    return visible


class GpusBusy(NoResources):
    """There are enough suitable GPUs, but some are in use. Waiting can fix this."""


@dataclass(frozen=True)
class GpuRequirements:
    count: int
    uuids: tuple[str, ...] = ()
    preferred: tuple[str, ...] = ()
    """The UUIDs of the GPUs that a resumed run used before."""
    needs_bf16: bool = False
    memory_bytes: int = 0


def named_uuids(names: list[str], found: GpuSurvey) -> tuple[str, ...]:
    _refuse_without_gpus(found)
    uuids: list[str] = []
    for name in names:
        gpu = find_gpu(name, found.gpus)
        if gpu is None:
            raise BadInput(
                f"--gpu-ids: {name!r} does not name one GPU.",
                "`scorewright gpus` lists indices and UUIDs.",
                cause="no_such_gpu",
            )
        if gpu.uuid is None:
            raise NoResources(
                f"GPU {gpu.index}: {gpu.reason}.",
                "Choose another; `scorewright gpus` lists them.",
                cause="gpu_unusable",
            )
        if gpu.uuid in uuids:
            raise BadInput(f"--gpu-ids names GPU {gpu.index} twice.", cause="gpu_named_twice")
        uuids.append(gpu.uuid)
    return tuple(uuids)


def candidates(wanted: GpuRequirements, found: GpuSurvey) -> list[Gpu]:
    """Returns the visible GPUs that meet the requirements, whether idle or busy."""
    visible = visible_indices(found.gpus)
    return [gpu for gpu in _asked(wanted, found) if gpu.index in visible and _why_unsuitable(gpu, wanted) is None]


def choose(wanted: GpuRequirements, found: GpuSurvey) -> list[Gpu]:
    """Picks idle GPUs: the preferred ones if possible, else a set of one model whose slowest link is fastest."""
    _refuse_without_gpus(found)
    possible = candidates(wanted, found)
    idle = [gpu for gpu in possible if gpu.state == "idle"]
    if len(idle) >= wanted.count:
        return list(min(combinations(idle, wanted.count), key=lambda gpus: _sort_key(gpus, wanted, found)))
    lines = [f"the run needs {plural(wanted.count, 'idle GPU')}, and {len(idle)} can be used."]
    lines += [
        f"GPU {gpu.index}: {_why_unsuitable(gpu, wanted) or gpu.reason}"
        for gpu in _asked(wanted, found)
        if gpu not in idle
    ]
    if len(possible) >= wanted.count:
        raise GpusBusy(
            "\n".join(lines),
            "Add --wait to queue for them, or choose others with --gpus or --gpu-ids.",
            cause="gpus_busy",
        )
    raise NoResources(
        "\n".join(lines), "Ask for fewer with --gpus, or train on the CPU with --cpu-ranks.", cause="too_few_gpus"
    )


def _asked(wanted: GpuRequirements, found: GpuSurvey) -> list[Gpu]:
    return [gpu for gpu in found.gpus if not wanted.uuids or gpu.uuid in wanted.uuids]


def _why_unsuitable(gpu: Gpu, wanted: GpuRequirements) -> str | None:
    if gpu.state == "unknown":
        return gpu.reason
    if wanted.needs_bf16 and gpu.capability and gpu.capability[0] < 8:
        return f"{gpu.name} has no bf16; set train.precision=fp32 to use it"
    if gpu.memory_bytes and gpu.memory_bytes < wanted.memory_bytes:
        return f"{gpu.name} has too little memory for this run"
    return None


def _sort_key(gpus: tuple[Gpu, ...], wanted: GpuRequirements, found: GpuSurvey) -> tuple[int, ...]:
    links = [found.distances[first.index, second.index] for first, second in combinations(gpus, 2)]
    not_preferred = sum(gpu.uuid not in wanted.preferred for gpu in gpus)
    return not_preferred > 0, len({gpu.name for gpu in gpus}), max(links, default=0), sum(links), not_preferred


def _refuse_without_gpus(found: GpuSurvey) -> None:
    if not found.gpus:
        raise NoResources(
            f"the run needs GPUs, and {found.problem}.",
            "Use a GPU host, or train on the CPU with --cpu-ranks 2.",
            cause="no_gpus",
        )


@dataclass(frozen=True)
class Reservation:
    gpus: list[Gpu]
    driver: str | None = None
    lock_descriptors: tuple[int, ...] = ()

    @property
    def uuids(self) -> list[str]:
        return [gpu.uuid for gpu in self.gpus if gpu.uuid]

    @property
    def names(self) -> str:
        return ", ".join(f"GPU {gpu.index}" for gpu in self.gpus)


@contextmanager
def reserve(wanted: GpuRequirements, wait: bool, reporter: EventReporter) -> Iterator[Reservation]:
    """Reserves a set of idle GPUs by locking them. With `wait`, it queues for them."""
    if wanted.count == 0:
        yield Reservation([])
        return
    is_waiting = False
    while True:
        found = survey()
        try:
            chosen = choose(wanted, found)
        except GpusBusy as busy:
            if not wait:
                raise
            if not is_waiting:
                reporter.note(f"Waiting: {busy.problem}")
                reporter.event(Waiting())
                is_waiting = True
            time.sleep(POLL_SECONDS * random.uniform(0.5, 1.5))
            continue
        with ExitStack() as held:
            if (descriptors := _lock_all(chosen, held)) and _still_idle(chosen):
                yield Reservation(chosen, found.driver, descriptors)
                return
        # Another launch got one of them first. Survey again for what is left.
        time.sleep(random.uniform(0.01, 0.1))


def _lock_all(gpus: list[Gpu], held: ExitStack) -> tuple[int, ...]:
    descriptors = []
    for gpu in gpus:
        assert gpu.uuid is not None
        if (descriptor := try_lock(gpu.uuid)) is None:
            return ()
        held.callback(os.close, descriptor)
        descriptors.append(descriptor)
    return tuple(descriptors)


def _still_idle(gpus: list[Gpu]) -> bool:
    """Checks again, with the locks held, that the GPUs are idle. Programs other than Scorewright take no lock."""
    idle = {gpu.uuid for gpu in probe().gpus if gpu.state == "idle"}
    return all(gpu.uuid in idle for gpu in gpus)
