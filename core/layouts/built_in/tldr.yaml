# Summarize from feedback. The title and the post are the prompt, and the choice is counted from 0.
name: TL;DR
needs: [info]
columns:
  prompt: 'join(`"\n\n"`, [info.title, info.post || info.article][?@])'
  response_a: summaries[0].text
  response_b: summaries[1].text
  winner: choice
values:
  winner: {0: a, 1: b}
