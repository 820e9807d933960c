# One rated conversation a row. The rows of one prompt become one ranking.
name: rated messages
extends: messages
kinds: [rm, cm, dpo]
