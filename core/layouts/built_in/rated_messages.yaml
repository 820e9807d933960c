name: rated messages
extends: messages
kinds: [rm, cm, dpo]
