# AlpacaFarm and AlpacaEval. The preference is counted from 1.
name: AlpacaFarm
columns:
  response_a: output_1
  response_b: output_2
  winner: preference
values:
  winner: {1: a, 2: b, 0: tie, 1.5: tie}
doubtful: [0, 1]
