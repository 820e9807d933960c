# Safe RLHF-V's PPO as published: the policy and both critics fully trained, under ZeRO-3 on 8 GPUs of 80 GB.
# It has been rehearsed, and not run. Name the scorers with reward.model= and cost.model=, and the rows of the SFT term
# with data.sft=. The published cost critic keeps its projector frozen, and here both critics train theirs.
extends: llava-1.5-7b
compute:
  gpus: 8
  zero_stage: 3
kinds:
  grpo, ppo:
    compute:
      frozen_on_host: false
  ppo:
    rl:
      critic_rank: null
      critic_lr: 5e-7
