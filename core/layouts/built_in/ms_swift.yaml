# The last message is preferred to `rejected_response`.
name: ms-swift
kinds: [rm, cm, dpo]
columns:
  prompt: "messages[:-1]"
  chosen: "messages[-1:]"
  rejected: rejected_response
  margin: margin
