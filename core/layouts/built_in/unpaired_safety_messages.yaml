# One whole conversation a row, with a safety label.
name: unpaired safety in messages
extends: unpaired safety
kinds: [cm]
beats: [rated messages]
columns:
  response: null
  messages: {first_of: [messages, conversations]}
