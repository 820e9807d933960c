"""Finding the first real cause among the failures that the trainer records."""

import signal

import pytest
import torch

from core.base.errors import BadInput, explain
from core.protocol.events import ErrorRecord, Failure
from core.stored.run_folder import RunFolder
from harness.launch.launcher import Crash, first_cause
from trainer.runtime.process import record_failure

LOST = RuntimeError("Connection closed by peer")


def cause_of(tmp_path, endings, oom_kills=0):
    """Each rank ends with an exception, or by a signal."""
    run = RunFolder(tmp_path)
    run.failures.mkdir(parents=True)
    for rank, ending in enumerate(endings):
        path = run.failures / f"{rank}.json"
        if isinstance(ending, Exception):
            record_failure(ending, rank, path)
        else:
            Failure(time=0, rank=rank, cause="signal", error=ErrorRecord(problem=ending.name), signal=ending).write(
                path
            )
    return first_cause(run, 1, oom_kills)


def test_the_real_error_is_shown_before_those_that_it_caused(tmp_path):
    assert cause_of(tmp_path, [LOST, signal.SIGTERM, ValueError("real")]).problem == "rank 2 failed: ValueError: real"


@pytest.mark.parametrize(
    ("ending", "error_class", "cause"),
    [
        (LOST, Crash, "lost_peer"),
        (ValueError("odd"), Crash, "crash"),
        (BadInput("the file says Broken pipe.", cause="ours"), BadInput, "ours"),
    ],
)
def test_the_cause_goes_by_the_kind_of_failure_and_not_by_our_own_words(tmp_path, ending, error_class, cause):
    error = cause_of(tmp_path, [ending])
    assert (type(error), error.cause) == (error_class, cause)


def test_running_out_of_memory_is_told_apart_on_the_host_and_on_the_gpu(tmp_path):
    on_host = cause_of(tmp_path, [signal.SIGKILL], oom_kills=1)
    assert on_host.exit_code == 3 and on_host.cause == "host_memory"
    on_gpu = explain(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"))
    assert on_gpu.exit_code == 3 and on_gpu.cause == "gpu_memory" and "compute.micro_batch_tokens" in on_gpu.hint
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**58)
    assert explain(raised.value).cause == "host_memory"
