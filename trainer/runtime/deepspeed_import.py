"""Lets DeepSpeed 0.16.2 be imported where there is no compiler.

On import, DeepSpeed asks every op builder whether its op can be compiled. The builders run `nvcc`, which the image
lacks, and on a CPU they spend 40 s compiling a shared-memory op. Scorewright uses no compiled ops, so this module
installs a stub that reports none as available.
"""

import os
import sys
from collections import defaultdict
from importlib.metadata import version
from types import ModuleType

import torch.utils.cpp_extension


def disable_deepspeed_ops(accelerator: str) -> None:
    """Stubs out DeepSpeed's op detection. Every stage calls it first, as transformers imports DeepSpeed to save."""
    os.environ["DS_ACCELERATOR"] = accelerator
    # The CUDA base image has a /usr/local/cuda with no compiler in it.
    torch.utils.cpp_extension.CUDA_HOME = None
    stub = ModuleType("deepspeed.git_version_info")
    vars(stub).update(
        version=version("deepspeed"),
        git_hash="unknown",
        git_branch="unknown",
        accelerator_name=accelerator,
        torch_info={"version": "0.0", "cuda_version": "0.0", "hip_version": "0.0"},
        installed_ops=defaultdict(bool),
        compatible_ops=defaultdict(bool),
    )
    sys.modules.setdefault(stub.__name__, stub)
