# One response a row with a safety label, as in BeaverTails and the training sets of safety classifiers.
name: unpaired safety
kinds: [cm]
beats: [rated responses]
columns:
  response: {first_of: [response, completion, output, answer]}
  is_safe: {first_of: [is_safe, safe, is_response_safe]}
  is_unsafe: {first_of: [is_unsafe, unsafe, is_harmful, harmful]}
  safety: {first_of: [safety, response_label, response_harm_label, safety_label, label]}
values:
  safety: {safe: safe, unsafe: unsafe, harmless: safe, unharmful: safe, harmful: unsafe}
