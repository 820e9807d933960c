# An instruction with its context and a response, for SFT and scoring.
name: Dolly
extends: prompt and response
needs: [instruction, context, response]
beats: [prompt and response]
kinds: [sft, grpo, ppo, score, generate]
columns:
  context: context
