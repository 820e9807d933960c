# One response a row, for SFT and scoring.
name: prompt and response
kinds: [sft, grpo, ppo, score, generate]
columns:
  response: {first_of: [response, completion, output, answer]}
  rating: {first_of: [rating, score, reward, overall_score, helpfulness]}
  rank: rank
  score_kind: {first_of: [score_kind, score_type]}
