# Above 0, the second response wins. The size of the preference is the margin.
name: HelpSteer3
needs: [context, overall_preference]
beats: [1 and 2]
columns:
  prompt: context
  response_a: response1
  response_b: response2
  winner: overall_preference
  margin: abs(to_number(overall_preference))
  category: {first_of: [category, domain]}
values:
  winner: {-3: a, -2: a, -1: a, 0: tie, 1: b, 2: b, 3: b}
