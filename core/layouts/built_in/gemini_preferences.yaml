# Vertex AI's preference tuning. Each of the completions has its score.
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
