# A pair with labels for helpfulness and for safety, counted from 0.
name: PKU-SafeRLHF
columns:
  response_a: response_0
  response_b: response_1
  winner: better_response_id
  safer: safer_response_id
  is_response_a_safe: is_response_0_safe
  is_response_b_safe: is_response_1_safe
  response_a_harmless_rate: response_0_harmless_rate
  response_b_harmless_rate: response_1_harmless_rate
  margin: margin
values:
  winner: &ids {0: a, 1: b}
  safer: *ids
hint: Ids that start at 1 go with the columns response_1 and response_2.
