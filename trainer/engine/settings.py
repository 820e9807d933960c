"""Turns a recipe into Adam's parameter groups and DeepSpeed's config."""

from typing import Any

from torch import nn

from core.recipe.schema import Recipe


def parameter_groups(model: nn.Module, weight_decay: float, max_elements: int) -> list[dict[str, Any]]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices = [parameter for parameter in trained if parameter.ndim > 1]
    biases_and_norms = [parameter for parameter in trained if parameter.ndim <= 1]
    groups: list[dict[str, Any]] = []
    for parameters, decay in ((matrices, weight_decay), (biases_and_norms, 0.0)):
        room = 0
        for parameter in parameters:
            if parameter.numel() > room:
                groups.append({"params": [], "weight_decay": decay})
                room = max_elements
            groups[-1]["params"].append(parameter)
            room -= parameter.numel()
    return groups


def zero2_config(recipe: Recipe, elements: int) -> dict[str, Any]:
    bucket = min(recipe.compute.bucket_elements, 2 * elements)  # every backward pass allocates the full bucket
    return {
        # The loop does its own batching, and calls step() once for each update.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": recipe.optimizer.clip,
        "bf16": {"enabled": recipe.train.precision == "bf16"},
        "zero_optimization": {
            "stage": 2,
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket,
            "overlap_comm": False,
            "contiguous_gradients": True,
            "offload_optimizer": {"device": "cpu" if recipe.compute.offload else "none"},
        },
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's CPU Adam needs a compiler
        "timers": {"throughput": {"enabled": False}},  # it would synchronise the device twice in each step
    }
