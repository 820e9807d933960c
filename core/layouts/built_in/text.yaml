name: text
kinds: [sft, grpo, ppo, score, generate]
columns:
  text: text
