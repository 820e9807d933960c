"""A rank's environment variables. The launcher imports this module, and must not import torch."""

from core.recipe.schema import ComputeSection

RENDEZVOUS = "SCOREWRIGHT_RENDEZVOUS"
"""The file through which the ranks of a single node meet. torch's own store would listen on every interface."""


def rank_environment(compute: ComputeSection) -> dict[str, str]:
    """Returns environment variables that libraries read on import, so they must be set before a rank starts."""
    settings = {
        "OMP_NUM_THREADS": str(compute.threads),
        "MKL_NUM_THREADS": str(compute.threads),
        "PYTHONHASHSEED": "0",
        "TOKENIZERS_PARALLELISM": "false",
    }
    if compute.gpus == 0:
        # Keeps glibc from returning every large tensor to the kernel, which costs a third of a step.
        settings |= {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
        # glibc's caches of small blocks keep freed tensors from merging, so that the heap would grow with each new
        # shape. Huge pages spare it most of its page faults.
        settings["GLIBC_TUNABLES"] = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0:glibc.malloc.hugetlb=1"
        # By default OpenMP's idle threads spin for milliseconds, on the cores that attention's own threads need.
        settings["GOMP_SPINCOUNT"] = "5000"
    else:
        # Packs vary in size, which would fragment the CUDA allocator's fixed-size segments.
        settings["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    if compute.gpus != 0 and compute.deterministic:
        settings |= {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "NCCL_ALGO": "Ring", "NCCL_NVLS_ENABLE": "0"}
    return settings
