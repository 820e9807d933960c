# HelpSteer 1 and 2. The rows of one prompt become one ranking.
name: rated responses
extends: prompt and response
kinds: [rm, cm, dpo]
