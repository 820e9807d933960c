# TRL, hh-rlhf and LLaMA-Factory have these columns too, with messages or transcripts in them.
name: plain
columns:
  chosen: chosen
  rejected: rejected
  is_chosen_safe: is_chosen_safe
  is_rejected_safe: is_rejected_safe
  chosen_harmless_rate: chosen_harmless_rate
  rejected_harmless_rate: rejected_harmless_rate
  margin: margin
