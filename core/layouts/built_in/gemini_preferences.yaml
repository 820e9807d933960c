# Vertex AI's preference tuning.
name: Gemini preferences
extends: Gemini
needs: [contents]
beats: [UltraFeedback]
columns:
  prompt: contents
  messages: null
  responses: completions[*].completion
  scores: completions[*].score
  rating: null
  rank: null
