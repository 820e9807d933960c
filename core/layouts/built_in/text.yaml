# A whole text a row, with no chat template, for SFT and scoring.
name: text
kinds: [sft, grpo, ppo, score, generate]
columns:
  text: text
