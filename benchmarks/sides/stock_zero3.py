"""One rank of the published method under stock ZeRO-3: DeepSpeed's own hooks, with transformers' `auto` settings."""

import time

import torch

from benchmarks.sides.stock import RECIPE, Stock, ranking_loss
from benchmarks.sides.task import DTYPE, TASK, batches, finish
from trainer.batching.batches import prefetch


def main() -> None:
    import deepspeed  # only after the stock side has disabled its ops

    torch.distributed.init_process_group("gloo")
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    model = Stock(TASK["model"]).train()
    model.model.gradient_checkpointing_enable()
    width, trained = model.head.shape[1], [each for each in model.parameters() if each.requires_grad]
    zero = {"reduce_bucket_size": width**2, "stage3_prefetch_bucket_size": int(0.9 * width**2)}
    zero |= {"stage": 3, "stage3_param_persistence_threshold": 10 * width}
    config: dict[str, object] = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": RECIPE.optimizer.clip}
    config |= {"bf16": {"enabled": torch.bfloat16 == DTYPE}, "zero_optimization": zero}
    adam = torch.optim.AdamW(trained, TASK["lr"], RECIPE.optimizer.betas, weight_decay=0, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=adam, config=config)
    seconds, losses, started = [], [], time.perf_counter()
    for _, inputs in prefetch(model.inputs, [batch[rank::ranks] for batch in batches()]):
        loss = ranking_loss(engine(inputs))
        engine.backward(loss)
        engine.step()
        torch.distributed.all_reduce(total := loss.detach())
        losses.append(total.item() / ranks)
        seconds.append(time.perf_counter() - started)
        started = time.perf_counter()
    if not rank:
        finish(seconds=seconds, losses=losses)
    torch.distributed.destroy_process_group()


main()
