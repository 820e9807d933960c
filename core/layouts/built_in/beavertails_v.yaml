# A pair with labels for helpfulness and for safety, counted from 1.
name: BeaverTails-V
columns:
  response_a: response_1
  response_b: response_2
  winner: more_helpful_response_id
  safer: safer_response_id
  is_response_a_safe: is_response_1_safe
  is_response_b_safe: is_response_2_safe
  response_a_harmless_rate: response_1_harmless_rate
  response_b_harmless_rate: response_2_harmless_rate
  margin: margin
values:
  winner: &ids {1: a, 2: b}
  safer: *ids
hint: Ids that start at 0 go with the columns response_0 and response_1.
