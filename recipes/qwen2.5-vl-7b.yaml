# Qwen2.5-VL-7B, with the data and the settings of llava-1.5-7b, for 4 GPUs of 80 GB.
# Its weights could not be fetched where this recipe was written, so it has only been rehearsed, and its pin has the
# model's sizes but no hashes. `scorewright pin` writes a full one, for model.pin.
extends: llava-1.5-7b
model:
  source: Qwen/Qwen2.5-VL-7B-Instruct
  max_image_tokens: 1024 # about 0.8 megapixels; the model's own limit is 16,384
