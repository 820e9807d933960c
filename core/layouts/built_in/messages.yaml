# One whole conversation a row, for SFT and scoring.
name: messages
extends: prompt and response
kinds: [sft, grpo, ppo, score, generate]
columns:
  response: null
  messages: {first_of: [messages, conversations]}
