name: Argilla
columns:
  response_a: response_1
  response_b: response_2
  winner: preference.responses
  counted_votes: preference.responses.status
needs: [preference.responses]
values:
  winner: {response_1: a, response_2: b, tie: tie, equal: tie, both: tie, neither: tie, both bad: tie}
  counted_votes: {submitted: yes, draft: no, discarded: no, pending: no}
