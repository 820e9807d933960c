"""`make gpu-report`: what one idle GPU can show of Scorewright, in minutes and with no network.

Reference: commands > make gpu-report

```sh
make gpu-report                                    # writes gpu-report/report.json and report.html
make gpu-report ALLOW_UNPINNED=1 PYTHON=python     # installs nothing, and uses that Python's torch 2.x
make gpu-report ARGS="parity memory --out DIR"     # only these parts
```

It checks correctness, speed, memory and determinism on one idle GPU, with random models and synthetic rows, so it needs
no network once the packages are installed. It is designed to take under 10 minutes and about 20 GB of temporary disk on
an 80 GB card. With no GPU, or with `ARGS=--cpu`, it runs on the CPU and says so. It then uses a small model in fp32,
with 2 timed updates.

- `parity` compares the scores and gradients of a small LLaVA with plain transformers. It fails if they differ by more
  than 1e-4 in fp32, or if in bf16 our error against fp32 is more than 3 times that of plain transformers.
- `speed` gives our updates per second, over 10 updates of 4 pairs. The model is the 7B, cut to as many layers as the
  most memory-hungry baseline can fit.
- `sampling` gives the tokens per second of that model as a policy, for 8 responses of 256 tokens to each of 8 prompts.
  It fails if the mean gap between the sampler's log-probabilities and the trainer's is over 1e-4, and more than 3 times
  the trainer's own gap to fp32.
- `published` and `no_checkpointing` give each baseline's updates per second, and our speedup. Each fails if the first
  update's losses differ.
- `matrix_rate` gives our FLOP/s in `speed`, as a fraction of that of a large matrix multiplication.
- `memory` compares that run's peak, as the driver reports it, with the plan and the rehearsal. It fails if the peak
  exceeds the plan by more than a tenth.
- `twice` and `killed` repeat 20 updates, the second with a `kill -9` and a resume. Each fails if a loss, a gradient
  fingerprint or a weight differs.

`parity`, `speed` and `sampling` name the attention kernel that ran, and fail if it fell back to plain attention. A part
that crashes, or takes more than 200 s on a GPU, is recorded as an `error` with its partial results, and the others
still run. Both files are rewritten after each part. The command fails if any part failed or crashed.
"""
