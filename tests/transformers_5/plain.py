"""Stock transformers with eager attention, on one whole sequence at a time."""

import torch
import transformers

from core.architectures.table import ARCHITECTURES


class Plain:
    def __init__(self, folder, model_class=None, **options):
        self.type = transformers.AutoConfig.from_pretrained(folder).model_type
        known = ARCHITECTURES.get(self.type)
        self.is_encoder, self.has_vision = bool(known and known.is_encoder), bool(known and known.vision_family)
        if self.has_vision:
            self.processor = transformers.AutoProcessor.from_pretrained(folder)
            self.processor.image_processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
            self.tokenizer, default = self.processor.tokenizer, transformers.AutoModelForImageTextToText
        else:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            default = transformers.AutoModelForCausalLM
        if self.is_encoder:
            default, options = transformers.AutoModelForSequenceClassification, options | {"num_labels": 1}
        eager = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
        self.model = (model_class or default).from_pretrained(folder, **eager, **options).eval()

    def inputs(self, prompt, response, image=None):
        if self.is_encoder:
            return self.tokenizer([prompt], [response], return_tensors="pt")
        if not self.has_vision:
            messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
            return {"input_ids": self.tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]}
        parts = [*([{"type": "image"}] if image else []), {"type": "text", "text": prompt}]
        messages = [
            {"role": "user", "content": parts},
            {"role": "assistant", "content": [{"type": "text", "text": response}]},
        ]
        return self.inputs_of(messages, [image] if image else None)

    def inputs_of(self, messages, images):
        text = self.processor.apply_chat_template(messages) + ("</s>" if self.type.startswith("llava") else "")
        return self.processor(
            text=text, images=images and [images], add_special_tokens=self.type != "gemma3", return_tensors="pt"
        )

    def scores(self, rows, head=None):
        """With no `head`, the model must be a classifier."""

        def score(inputs):
            if head is None:
                return self.model(**inputs).logits[0, 0]
            return head[0] @ self.model.base_model(**inputs).last_hidden_state[0, -1]

        return torch.stack([score(inputs) for inputs in self.all_inputs(rows)])

    def log_probs(self, rows):
        """Of each response, with its closing tokens."""
        found = []
        for inputs in self.all_inputs(rows):
            tokens = inputs["input_ids"][0]
            start = next(
                end for end in range(len(tokens)) if self.tokenizer.decode(tokens[:end]).endswith("assistant\n")
            )
            log_probs = self.model(**inputs).logits[0, start - 1 : -1].log_softmax(-1)
            found.append(log_probs.gather(1, tokens[start:, None]).sum())
        return torch.stack(found)

    def all_inputs(self, rows):
        return [self.inputs(prompt, each, image) for prompt, responses, image in rows for each in responses]
