"""A stack is a locked set of the trainer's packages. Each runtime builds its venv or image from one."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from core.architectures.table import stack_for
from core.base.hashing import sha256_of_file
from core.recipe.schema import ModelSection, StackName
from harness.host.paths import PINS

OLDEST_DRIVER = 525
"""The first NVIDIA driver that runs CUDA 12, which every stack's torch is built for."""


@dataclass(frozen=True)
class Stack:
    name: StackName
    lock_name: str
    """The name of the lock file in pins/."""

    @property
    def lock(self) -> Path:
        return PINS / self.lock_name

    @property
    def lock_sha256(self) -> str:
        return sha256_of_file(self.lock)


STACKS: dict[str, Stack] = {stack.name: stack for stack in (Stack("transformers-4.48", "runtime.txt"),)}
DEFAULT_STACK = STACKS["transformers-4.48"]
"""The stack for commands that have no model to choose one by, such as `doctor` and `image`."""


def stack_of(settings: ModelSection, config: dict[str, Any]) -> Stack:
    return STACKS[stack_for(settings, config)]
