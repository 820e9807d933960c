# An annotators' spreadsheet whose label is counted from 1.
name: 1 and 2
columns:
  response_a: {first_of: [response_1, response1, answer_1, answer1, completion_1]}
  response_b: {first_of: [response_2, response2, answer_2, answer2, completion_2]}
  winner:
    first_of: [winner, "which_is_better?", which_is_better, better, better_response, preferred, preference, choice, label, votes]
  margin: margin
  category: {first_of: [category, topic]}
values:
  winner:
    {1: a, 2: b, tie: tie, response 1: a, response 2: b, response1: a, response2: b, answer 1: a, answer 2: b,
     answer1: a, answer2: b, draw: tie, equal: tie, same: tie, both: tie, neither: tie, both good: tie, both bad: tie}
doubtful: [0, 1]
