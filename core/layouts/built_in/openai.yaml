# OpenAI's preference fine-tuning.
name: OpenAI
beats: [prompts]
columns:
  prompt: input.messages
  tools: input.tools
  chosen: preferred_output
  rejected: non_preferred_output
