# A list of responses whose best comes first.
name: ranked list
columns:
  ranked_responses: ranked_responses
  is_safe: is_safe
