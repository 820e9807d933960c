# The columns of TRL, SPA-VL, RLAIF-V, MM-RLHF, LLaMA-Factory and hh-rlhf. They hold texts, messages, or whole
# `Human:` and `Assistant:` transcripts.
name: plain
columns:
  chosen: chosen
  rejected: rejected
  is_chosen_safe: is_chosen_safe
  is_rejected_safe: is_rejected_safe
  chosen_harmless_rate: chosen_harmless_rate
  rejected_harmless_rate: rejected_harmless_rate
  margin: margin
