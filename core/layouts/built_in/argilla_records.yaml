# What Argilla 2 writes with `records.to_json()`. Only the submitted votes count.
name: Argilla records
needs: [fields, responses]
unless: [prompt, scores]
beats: [list]
columns:
  prompt: fields.prompt || fields.question || fields.instruction
  context: fields.context
  system: fields.system
  response_a: fields.response_1 || fields.response1 || fields.response_a
  response_b: fields.response_2 || fields.response2 || fields.response_b
  winner: (responses.preference || values(responses || `{}`)[0])[?status == null || status == 'submitted'].value
  vote_questions: (responses.preference && ['preference']) || keys(responses || `{}`)
values:
  winner:
    {response_1: a, response_2: b, response1: a, response2: b, response_a: a, response_b: b,
     tie: tie, equal: tie, both: tie, neither: tie, both bad: tie}
