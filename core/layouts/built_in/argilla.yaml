# An Argilla export. As in any layout, only the submitted votes count if a label's column has a `LABEL.status` beside it.
name: Argilla
columns:
  response_a: response_1
  response_b: response_2
  winner: preference.responses
needs: [preference.responses]
values:
  winner: {response_1: a, response_2: b, tie: tie, equal: tie, both: tie, neither: tie, both bad: tie}
