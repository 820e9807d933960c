"""Where the time of an update goes."""

from benchmarks import training
from benchmarks.measuring import Settings, run_side
from benchmarks.updates import LR


def profile(settings: Settings) -> None:
    for name, make in (("LLaVA", training.llava_workload), ("SmolLM2-135M on pku-safety", training.pku_workload)):
        if workload := make(settings):
            batches = workload.write_batches(settings, 0)
            found = run_side(settings, "profiled", {"model": workload.model, "batches": batches, "lr": LR})
            print(f"{name}, one update of {found['seconds']:.1f} s:")
            for kind, share in found["shares"].items():
                print(f"  {share:4.0%} {kind}")
            print(f"  The gradients' norm and checksum together take {found['fingerprint'] / found['seconds']:.2%}.")
