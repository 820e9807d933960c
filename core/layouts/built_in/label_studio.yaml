# The JSON export of a project that has a Pairwise tag. The annotations that were not cancelled are the votes.
name: Label Studio
needs: [annotations]
columns:
  prompt: data.prompt || data.question || data.instruction
  context: data.context
  system: data.system
  image: data.image
  response_a: data.answer1
  response_b: data.answer2
  winner: "annotations[?!was_cancelled].result[] | [?type == 'pairwise'].value.selected"
  vote_questions: "annotations[?!was_cancelled].result[] | [?type == 'pairwise'].from_name"
values:
  winner: {left: a, right: b, none: null}
