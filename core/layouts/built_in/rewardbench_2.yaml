# As RM-Bench. Its own columns tell it from `plain` even in a table, where a list is text.
name: RewardBench 2
extends: RM-Bench
needs: [num_correct, num_incorrect, subset]
beats: [plain, RM-Bench]
