# Each of the completions has its `response` and `overall_score`.
name: UltraFeedback
extends: list
columns:
  responses: completions
  category: {first_of: [category, source]}
