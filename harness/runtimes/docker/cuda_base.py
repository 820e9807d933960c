"""Checks the driver against the pinned CUDA base image up front. NVIDIA's hook checks only at container start."""

from harness.host.stacks import OLDEST_DRIVER
from harness.runtimes.base import GpuHost, RuntimeUnavailable
from harness.runtimes.image_settings import base_image, pinned_base_image, ready_image

# From the base image's NVIDIA_REQUIRE_CUDA.
FIRST_DRIVER = 570
OLDER_BRANCHES = (535, 550, 560, 565)
"""Older driver branches that are also accepted, except on consumer cards."""
CONSUMER_BRANDS = ("GeForce", "TITAN")


def driver_refusal(host: GpuHost) -> RuntimeUnavailable | None:
    if not host.driver or ready_image() or base_image() != pinned_base_image():
        return None
    branch = int(host.driver.partition(".")[0])
    is_consumer = any(brand in name for name in host.gpu_names for brand in CONSUMER_BRANDS)
    if not OLDEST_DRIVER <= branch < FIRST_DRIVER or (branch in OLDER_BRANCHES and not is_consumer):
        return None
    where = " on a consumer card" if branch in OLDER_BRANCHES else ""
    return RuntimeUnavailable(
        f"the CUDA base image refuses driver {host.driver}{where}, although the training stack runs on it.",
        f"Use --runtime venv, set SCOREWRIGHT_BASE_IMAGE=ubuntu:24.04, or update to driver {FIRST_DRIVER} or later.",
    )
