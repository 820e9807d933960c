# Any number of responses, with a value for each. `score` and `best-of-n` write this layout.
name: list
columns:
  responses: responses
  scores: scores
  ratings: ratings
  ranks: ranks
  is_safe: is_safe
  costs: costs
  score_kind: {first_of: [score_kind, score_type]}
  best_index: best_index
  max_cost: max_cost
  reason: reason
