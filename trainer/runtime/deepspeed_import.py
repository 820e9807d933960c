"""Lets DeepSpeed 0.16.2 be imported where there is no compiler.

At import it asks every op builder whether its op could be compiled, and they run `nvcc`, which the image
lacks. On a CPU it then spends 40 s compiling a shared-memory op. Scorewright uses no compiled op, so it
answers the question itself: none can be.
"""

import os
import sys
from collections import defaultdict
from importlib.metadata import version
from types import ModuleType

import torch.utils.cpp_extension


def tame_deepspeed(accelerator: str) -> None:
    """Every stage calls this first, because transformers imports DeepSpeed too when it saves a model."""
    os.environ["DS_ACCELERATOR"] = accelerator
    # The CUDA base image has a /usr/local/cuda with no compiler in it.
    torch.utils.cpp_extension.CUDA_HOME = None
    answers = ModuleType("deepspeed.git_version_info")
    vars(answers).update(
        version=version("deepspeed"),
        git_hash="unknown",
        git_branch="unknown",
        accelerator_name=accelerator,
        torch_info={"version": "0.0", "cuda_version": "0.0", "hip_version": "0.0"},
        installed_ops=defaultdict(bool),
        compatible_ops=defaultdict(bool),
    )
    sys.modules.setdefault(answers.__name__, answers)
