# Vertex AI's supervised tuning.
name: Gemini
extends: messages
kinds: [sft, grpo, ppo, score, generate]
unless: [completions]
columns:
  messages: contents
  system: 'join(`"\n"`, (system_instruction || systemInstruction).parts[*].text || `[]`)'
