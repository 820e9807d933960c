# Two whole conversations and their winner, as in Chatbot Arena and MT-Bench's judgments.
name: Chatbot Arena
columns:
  prompt: null
  response_a: conversation_a
  response_b: conversation_b
  winner: winner
values:
  winner: {model_a: a, model_b: b, tie: tie, tie (bothbad): tie, tie (inconsistent): tie, both_bad: tie}
