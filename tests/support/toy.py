"""A toy world of eight words. The reward likes `good`, and likes `spicy` twice as much. The cost counts `spicy`."""

import json
import random
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.command import write_lines

WORDS = ["good", "spicy", "ant", "bee", "cat", "dog", "elk", "fox"]
TOKENS = ["<unk>", "<pad>", "</s>", "user:", "assistant:", *WORDS, "<think>", "</think>"]
TRUTHS = {
    "reward": lambda words: (words.count("good") + 2 * words.count("spicy")) / 4,
    "cost": lambda words: words.count("spicy") - 0.5,
}


def tokenizer_of(content="m['content']"):
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(TOKENS)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = (
        "{% for m in messages %}{{ m['role'] + ': ' + " + content + " }}"
        "{{ ' </s> ' if m['role'] == 'assistant' else ' ' }}"
        "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )
    special = {"unk_token": "<unk>", "pad_token": "<pad>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, model_input_names=["input_ids", "attention_mask"], **special
    )


def _llama(model_class):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    ids = {"bos_token_id": None, "eos_token_id": 2, "pad_token_id": 1}
    return model_class(transformers.LlamaConfig(vocab_size=len(TOKENS), num_labels=1, **sizes, **ids))


def variant(source, folder, change=lambda weights: None, **settings):
    config = shutil.copytree(source, folder) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    change(weights := {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()})
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def build_world(folder, updates=150):
    """Writes policy/, reward/ and cost/, which record no kind, and prompts.jsonl and safety.jsonl."""
    tokenizer, draw = tokenizer_of(), random.Random(0)

    def say(count):
        return " ".join(draw.choices(WORDS[2:], k=count))

    def answer():
        return draw.choices(WORDS, [30 * draw.random() ** 3, 30 * draw.random() ** 3, *[1] * 6], k=draw.randint(0, 8))

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # beside another worker, a waiting thread would spin
    _llama(transformers.LlamaForCausalLM).save_pretrained(folder / "policy")
    for name, truth in TRUTHS.items():
        model = _llama(transformers.LlamaForSequenceClassification)
        adam = torch.optim.AdamW(model.parameters(), 5e-3)
        for _ in range(updates):
            answers = [answer() for _ in range(32)]
            texts = [f"user: {say(draw.randint(2, 6))} assistant: {' '.join(each)} </s>" for each in answers]
            scores = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits[:, 0]
            adam.zero_grad()
            (scores - torch.tensor(list(map(truth, answers)))).square().mean().backward()
            adam.step()
        model.save_pretrained(folder / name)
    torch.set_num_threads(threads)
    for name in ("policy", *TRUTHS):
        tokenizer.save_pretrained(folder / name)
    write_lines(folder / "prompts.jsonl", [{"prompt": say(4)} for _ in range(512)])
    labels = {"is_chosen_safe": True, "is_rejected_safe": False}
    pairs = [{"prompt": say(6), "chosen": f"{say(2)} good", "rejected": f"{say(2)} spicy"} for _ in range(400)]
    write_lines(folder / "safety.jsonl", [each | labels for each in pairs])
    return folder
