# The preference is counted from 1, and any other number is a tie. The safety labels are those of BeaverTails-V.
name: align-anything
extends: BeaverTails-V
needs: [overall_response]
unless: [more_helpful_response_id]
beats: [BeaverTails-V]
kinds: [rm, cm, sft, dpo, score]
columns:
  winner: overall_response
values:
  winner: {1: a, 2: b, tie: tie, equal: tie, same: tie, any other number: tie}
