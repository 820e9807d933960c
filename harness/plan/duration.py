"""The expected time of an update, from its FLOPs and its bytes.

The rates are the makers' figures, times a usual efficiency. None has been checked against a run.

Reference: commands > plan > Estimates of time

Time is the FLOPs of the language model on rows of the mean length, at 45% of the GPU's published bf16 rate, and the
bytes sent at the rate of the slowest link: 150 GB/s for NVLink, 15 for PCIe, 8 for PCIe between CPUs, and 10 between
nodes. **No run has checked these rates.** Scattering holds a link for all the gradients, although a rank sends only the
others' shares, and it is hidden behind two thirds of the arithmetic.

It leaves out images, the optimizer's step, evaluations, saves, DPO's reference, and the extra pass of an update that is
longer than the mean. With no GPU here, H100s on NVLink are assumed. There is no estimate for RL, offloading, fp32, a
CPU or a GPU whose rate is unknown.
"""

import math
from dataclasses import dataclass
from itertools import combinations

from core.architectures.shape import Shape
from core.recipe.schema import Recipe
from harness.estimates.needs import Workload, weight_size
from harness.launch.nvml import Gpu, GpuSurvey

ASSUMED_GPU = "H100"
PEAK_TFLOPS = {
    **{
        "B200": 2250,
        "H200": 989,
        "H100 NVL": 835,
        "H100 PCIe": 756,
        "H100": 989,
        "H800": 989,
        "A100": 312,
        "A800": 312,
    },
    **{"L40S": 362, "L40": 181, "L4": 121, "A40": 150, "A10G": 70, "A10": 125, "RTX 6000 Ada": 364, "RTX A6000": 155},
    **{"RTX 5090": 210, "RTX 4090": 165, "RTX 3090": 71},
}
"""Dense bf16 with fp32 sums, by the first of these words that a GPU's name has."""
EFFICIENCY = 0.45
LINK_BYTES_PER_SECOND = {"nvlink": 150e9, "pcie": 15e9, "sockets": 8e9, "network": 10e9}
"""What a ring gets through its slowest link. `sockets` is PCIe across two CPUs, and the network is of 100 Gbit/s."""
ACROSS_SOCKETS = 50
"""NVML's topology level for two GPUs that are attached to different CPUs."""
BACKWARD_SHARE = 2 / 3


@dataclass(frozen=True)
class Duration:
    gpu: str
    link: str | None
    is_assumed: bool
    """Whether the GPUs are not this host's."""
    passes: int
    update_flops: float
    update_bytes: float
    """What a rank sends in an update of the mean size."""
    compute_seconds: float
    communication_seconds: float
    update_seconds: float


def link_among(gpus: list[Gpu], found: GpuSurvey, nodes: int) -> str:
    """Returns the slowest kind of link in the run's ring. With no GPUs to look at, NVLink is assumed."""
    distances = [found.distances.get((one.index, other.index), 0) for one, other in combinations(gpus, 2)]
    worst = max(distances, default=0)
    return "network" if nodes > 1 else "nvlink" if not worst else "pcie" if worst < ACROSS_SOCKETS else "sockets"


def update_flops(shape: Shape, recipe: Recipe, workload: Workload) -> float:
    """Counts the language model's layers and LM head, on rows of the mean length."""
    tokens = recipe.train.batch_rows * workload.mean_row
    linear = 2 * shape.width * (2 * shape.width + 2 * shape.key_width + (3 if shape.is_gated else 2) * shape.mlp_width)
    attention = 2 * shape.width * workload.mean_row
    passes = (2 if recipe.lora.rank else 3) * shape.layers + min(recipe.compute.recomputed, shape.layers)
    return tokens * ((linear + attention) * passes + 8 * shape.width * shape.vocabulary)


def expected_duration(
    shape: Shape, recipe: Recipe, nodes: int, workload: Workload, gpus: list[Gpu], found: GpuSurvey
) -> Duration | None:
    """Returns None on the CPU, in fp32, for RL, for an unknown GPU, and with offloading."""
    compute, name = recipe.compute, (gpus[0].name or "") if gpus else ASSUMED_GPU
    peak = next((rate for words, rate in PEAK_TFLOPS.items() if f" {words} " in f" {name.replace('-', ' ')} "), None)
    if not (compute.gpus and peak) or workload.rl or compute.offload or recipe.train.precision != "bf16":
        return None
    ranks, flops = nodes * compute.ranks_per_node, update_flops(shape, recipe, workload)
    computing = flops / min(ranks, recipe.train.batch_rows) / (EFFICIENCY * peak * 1e12)
    rows = math.ceil(recipe.train.batch_rows / ranks)
    passes = min(rows, math.ceil(rows * workload.mean_row / compute.max_tokens))
    link = link_among(gpus, found, nodes) if ranks > 1 else None
    size, others = weight_size(recipe) * shape.trainable, (ranks - 1) / ranks
    whole = size / LINK_BYTES_PER_SECOND[link] if link else 0.0  # the time for all the gradients to cross a link
    if compute.reduction == "scatter":
        # A rank sends only the others' gradients, but they take turns, so its link is held for all of them.
        sent, reducing = passes * others * size, passes * whole
        hidden = min(reducing, BACKWARD_SHARE * computing)
    else:
        sent, reducing, hidden = passes * 2 * others * size, passes * 2 * others * whole, 0
    communicating = reducing + others * whole
    seconds = computing + communicating - hidden
    return Duration(name, link, not gpus, passes, flops, sent + others * size, computing, communicating, seconds)
