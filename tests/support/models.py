"""Small random models of each family, and plain transformers' way to score with them."""

import re

import numpy
import torch
import transformers
from PIL import Image

from trainer.models.tiny import build_tiny_llava, tiny_tokenizer

TEXT_FAMILIES = ("llama", "qwen2", "mistral", "gpt_neox")
VISION_FAMILIES = ("llava", "idefics3")
FAMILIES = TEXT_FAMILIES + VISION_FAMILIES
SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
# As in SmolLM2, each turn ends with the token that is also EOS and the pad token.
TURNS = "{% for m in messages %}{{ '<s>' + m['role'] + '\\n' + m['content'] + '</s>\\n' }}{% endfor %}"
PARTS = (
    "{% for m in messages %}{{ m['role'] }}: {% for part in m['content'] %}"
    "{{ '<image>' if part['type'] == 'image' else part['text'] }}{% endfor %}<end_of_utterance> {% endfor %}"
)


def build_model(family, folder):
    torch.manual_seed(1)
    if family == "llava":
        build_tiny_llava(folder)
    elif family == "idefics3":
        _build_idefics3(folder)
    else:
        build_text_model(family, folder)


def build_text_model(family, folder, **settings):
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    if family != "gpt_neox":
        tokenizer.chat_template = TURNS
        settings = {"num_key_value_heads": 2} | settings
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        initializer_range=0.1,
        **SHAPE | settings,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # biases start at 0 and norms at 1, where leaving one out would not show
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter) if parameter.ndim == 1 else 0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _build_idefics3(folder):
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 96}, max_image_size={"longest_edge": 32})
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=PARTS)
    config = transformers.Idefics3Config(
        vision_config={"image_size": 32, "patch_size": 8, **SHAPE},
        text_config={"model_type": "llama", "vocab_size": len(tokenizer), "num_key_value_heads": 2, **SHAPE},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        scale_factor=2,
        pad_token_id=2,
    )
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    processor.save_pretrained(folder)


def noise_image(width, height, seed=0):
    return Image.fromarray(numpy.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=numpy.uint8))


def llama_70b(folder):
    """Only the config, with Llama 3's sizes."""
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    transformers.LlamaConfig(**sizes, **heads, max_position_embeddings=8192).save_pretrained(folder)
    return folder


class PlainScorer:
    """Stock transformers with eager attention, on one whole sequence at a time."""

    def __init__(self, folder, head):
        self.head = torch.nn.Parameter(head.detach().clone())
        self.family = transformers.AutoConfig.from_pretrained(folder).model_type
        options = {"attn_implementation": "eager", "torch_dtype": torch.float32}
        if self.family in TEXT_FAMILIES:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
        else:
            self.processor = transformers.AutoProcessor.from_pretrained(folder)
            self.tokenizer = self.processor.tokenizer
            self.model = transformers.AutoModelForVision2Seq.from_pretrained(folder, **options)
        if self.family == "llava":
            vars(self.processor).update(
                patch_size=8, num_additional_image_tokens=1, vision_feature_select_strategy="default"
            )
        head_name = re.compile("vision_tower|vision_model|lm_head|embed_out")
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(not head_name.search(name))

    def trained(self):
        return {name: each for name, each in self.model.named_parameters() if each.requires_grad} | {"head": self.head}

    def inputs(self, prompt, response, image=None):
        if self.family == "gpt_neox":
            text = f"<s>User: {prompt}\n\nAssistant: {response}</s>"
            return self.tokenizer(text, add_special_tokens=False, return_tensors="pt")
        if self.family in TEXT_FAMILIES:
            messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
            return self.tokenizer.apply_chat_template(messages, return_dict=True, return_tensors="pt")
        if self.family == "llava":
            text = "USER: " + ("<image>\n" if image else "") + f"{prompt} ASSISTANT: {response} </s>"
        else:
            text = (
                f"user: {'<image>' if image else ''}{prompt}<end_of_utterance> assistant: {response}<end_of_utterance> "
            )
        if image is None:
            return self.tokenizer(text, return_tensors="pt")
        return self.processor(text=text, images=[image], return_tensors="pt")

    def score(self, prompt, response, image=None):
        states = self.model(**self.inputs(prompt, response, image), output_hidden_states=True).hidden_states
        return self.head[0] @ states[-1][0, -1]


def snippet_of(folder, dtype="auto"):
    """Runs the snippet of an export's model card, and gives what it defines."""
    (snippet,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    namespace = {}
    exec(snippet.replace('dtype="auto"', f'dtype="{dtype}"'), namespace)
    return namespace


def scorer_from_card(folder, dtype="auto"):
    return snippet_of(folder, dtype)["load_scorer"](folder)
