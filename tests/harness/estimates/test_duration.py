"""The expected time of an update, against arithmetic."""

from itertools import combinations

import pytest

from core.architectures.shape import shape_of
from core.recipe.schema import Recipe
from harness.estimates.needs import Workload
from harness.host.pins import built_in_manifests
from harness.launch.nvml import Gpu, GpuSurvey
from harness.plan.duration import expected_duration

SHAPE = shape_of(built_in_manifests("models")["llava-1.5-7b"].facts["config"])
GRADIENTS = 2 * 6_628_589_568


def on(name, distance=0, nodes=1, **compute):
    gpus = [Gpu(index, "idle", "", name=name) for index in range(4)]
    found = GpuSurvey(gpus, distances=dict.fromkeys(combinations(range(4), 2), 0) | {(1, 3): distance})
    return expected_duration(SHAPE, Recipe().changed("compute", **compute), nodes, Workload(4000, 1000), gpus, found)


def test_the_7b_takes_six_flops_a_weight_and_a_token_and_its_slowest_link_counts():
    nvlink, pcie = on("NVIDIA A100-SXM4-80GB"), on("NVIDIA A100 80GB PCIe", distance=30)
    assert nvlink.update_flops == pytest.approx(6 * 6.5e9 * 16 * 1000, rel=0.03)
    assert nvlink.compute_seconds == pcie.compute_seconds == pytest.approx(nvlink.update_flops / 4 / (0.45 * 312e12))
    assert nvlink.update_bytes == 2 * 3 / 4 * GRADIENTS
    # Over NVLink only the gathering of the weights is left to wait for. Over PCIe the gradients outlast the arithmetic.
    assert nvlink.update_seconds == pytest.approx(nvlink.compute_seconds + 3 / 4 * GRADIENTS / 150e9)
    assert pcie.update_seconds == pytest.approx(pcie.compute_seconds / 3 + (1 + 3 / 4) * GRADIENTS / 15e9)
    assert [each.link for each in (nvlink, pcie, on("NVIDIA L40S", 50), on("NVIDIA H200", nodes=2))] == [
        *("nvlink", "pcie", "sockets", "network")
    ]


def test_more_passes_and_all_reducing_send_more():
    old = on("NVIDIA H100 80GB HBM3", 30, micro_batch_tokens=2048, reduction="all_reduce")
    assert (old.passes, old.update_bytes) == (2, (2 + 2 + 1) * 3 / 4 * GRADIENTS)
    assert old.update_seconds == pytest.approx(old.compute_seconds + old.update_bytes / 15e9)


def test_a_name_is_matched_by_whole_words_and_an_unknown_gpu_gets_no_guess():
    assert on("NVIDIA L4").compute_seconds > on("NVIDIA L40").compute_seconds > on("NVIDIA L40S").compute_seconds
    assert on("NVIDIA RTX A4000") is None


def test_offloading_gets_no_guess_as_the_hosts_optimizer_would_dominate():
    assert on("NVIDIA H200", offload=True) is None and on("NVIDIA H200")
