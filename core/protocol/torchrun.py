"""Builds torchrun's options. This is separate from the launcher so that `plan` can print them without torch."""

from core.protocol.job import Cluster
from core.recipe.schema import ComputeSection


def torchrun_options(cluster: Cluster, compute: ComputeSection, spare_port: int | str) -> list[str]:
    return [
        f"--nnodes={cluster.nodes}",
        f"--node-rank={cluster.node_rank}",
        f"--nproc-per-node={compute.ranks_per_node}",
        f"--master-addr={cluster.master_host}",
        f"--master-port={cluster.master_port or spare_port}",
        "--module",
    ]
