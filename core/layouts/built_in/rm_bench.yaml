# `chosen` and `rejected` are lists, and each of the first beats each of the second.
name: RM-Bench
when: type(chosen[0]) == 'string' && type(rejected[0]) == 'string'
beats: [plain]
columns:
  responses: "[chosen, rejected][]"
  ranks: "[map(&`1`, chosen), map(&`2`, rejected)][]"
  category: {first_of: [category, subset, domain]}
