# Vertex AI's supervised tuning. A part is a text or an image. Function calls and thoughts are refused.
name: Gemini
extends: messages
kinds: [sft, grpo, ppo, score, generate]
unless: [completions]
columns:
  messages: contents
  system: 'join(`"\n"`, (system_instruction || systemInstruction).parts[*].text || `[]`)'
