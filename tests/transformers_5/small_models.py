"""Small random models of each type, saved by transformers 5 with a tokenizer or processor like the real one's."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

WINDOW = 12
SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SHAPE | {"num_key_value_heads": 2, "head_dim": 16}
WINDOWED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = GROUPED | WINDOWED | {"query_pre_attn_scalar": 5}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
DELTA_NET = GROUPED | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
TEXT = {
    "qwen3": GROUPED,
    "qwen3_moe": GROUPED | EXPERTS,
    "qwen3_5_text": DELTA_NET,
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3_text": GEMMA,
    "phi3": SHAPE | {"num_key_value_heads": 2, "sliding_window": WINDOW, "partial_rotary_factor": 0.5},
    "olmo2": SHAPE,
    "smollm3": SHAPE | {"num_key_value_heads": 2, "no_rope_layers": [1, 0]},
    "granite": SHAPE
    | {"attention_multiplier": 0.7, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 4.0},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True},
    "llama": GROUPED | {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
    "mistral": GROUPED | {"sliding_window": WINDOW},
    "qwen2": SHAPE | {"num_key_value_heads": 2},
    "gpt_neox": SHAPE,
    # Neither is listed anywhere. Cohere has no classifier class, and BLOOM's attention cannot be replaced.
    "cohere": SHAPE,
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
}
ENCODERS = {
    "bert": SHAPE,
    "roberta": SHAPE | {"type_vocab_size": 1},
    "distilbert": {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4},
    "deberta-v2": SHAPE | {"pooler_hidden_size": 32, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "modernbert": SHAPE | {"local_attention": WINDOW, "cls_token_id": 1, "sep_token_id": 2},
}
VISION = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "llava_next", "gemma3", "smolvlm", "llava", "idefics3")
DECODERS = (*TEXT, *VISION)
TYPES = (*DECODERS, *ENCODERS)
UNSHARED = ("qwen3_5_text", "qwen3_5", "bloom", *ENCODERS)

SPECIAL = ["<pad>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
CHAT_ML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def parts_template(image, opening="", closing="<|im_end|>\n"):
    return (
        opening + "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
        f"{{{{ '{image}' if part.type == 'image' else part.text }}}}{{% endfor %}}{closing}{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def byte_tokenizer(extra=(), wrapping=None, **settings):
    """One token for each byte."""
    special = [*SPECIAL, *extra]
    vocabulary = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(special)
    if wrapping:
        backend.post_processor = processors.TemplateProcessing(*wrapping, special_tokens=[("<s>", 1), ("</s>", 2)])
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names | settings)


def ids_of(tokenizer):
    return {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def build_model(name, folder, model_class=None, **changes):
    torch.manual_seed(1)
    if name in TEXT:
        processor, auto_class = byte_tokenizer(chat_template=CHAT_ML), transformers.AutoModelForCausalLM
        settings = TEXT[name] | ids_of(processor)
    elif name in ENCODERS:
        inputs = ["input_ids", "attention_mask", *(["token_type_ids"] if name in ("bert", "deberta-v2") else [])]
        wrapping = "<s> $A </s>", "<s> $A </s> $B:1 </s>:1"
        processor = byte_tokenizer(wrapping=wrapping, sep_token="</s>", model_input_names=inputs)
        settings, auto_class = ENCODERS[name] | ids_of(processor), transformers.AutoModelForMaskedLM
    else:
        (processor, settings), auto_class = vision_parts(name), transformers.AutoModelForImageTextToText
    model = (model_class or auto_class).from_config(transformers.AutoConfig.for_model(name, **settings | changes))
    with torch.no_grad():  # biases start at 0, norms at 1 and matrices near 0, where a fault would not show
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def vision_parts(name):
    """Returns a processor, and the arguments of the config."""
    if name.startswith("qwen"):
        return _qwen_parts(name)
    encoder = SHAPE | {"image_size": 32, "patch_size": 8}
    if name == "gemma3":
        names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
        tokenizer = byte_tokenizer(names.values(), ("<s> $A", "<s> $A $B"), extra_special_tokens=names)
        images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
        template = parts_template("<start_of_image>", "{{ bos_token }}")
        return transformers.Gemma3Processor(images, tokenizer, template, image_seq_length=16), {
            "text_config": GEMMA | ids_of(tokenizer),
            "vision_config": encoder | {"vision_use_head": False},
            "mm_tokens_per_image": 16,
            "image_token_index": tokenizer.image_token_id,
        }
    if name.startswith("llava"):
        tokenizer = byte_tokenizer(["<image>"], ("<s> $A", "<s> $A $B"))
        crop = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
        grids = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64], [96, 32]]} if name == "llava_next" else {}
        images = (transformers.LlavaNextImageProcessor if grids else transformers.CLIPImageProcessor)(**crop, **grids)
        processor = (transformers.LlavaNextProcessor if grids else transformers.LlavaProcessor)(
            images, tokenizer, 8, "default", parts_template("<image>", closing=" "), num_additional_image_tokens=1
        )
        return processor, grids | {
            "text_config": {"model_type": "mistral" if grids else "llama"}
            | TEXT["mistral" if grids else "llama"]
            | ids_of(tokenizer),
            "vision_config": {"model_type": "clip_vision_model"} | encoder,
            "image_token_index": tokenizer.convert_tokens_to_ids("<image>"),
        }
    tokenizer = byte_tokenizer(["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"])
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    shared = {"tokenizer": tokenizer, "image_seq_len": 4, "chat_template": parts_template("<image>")}
    if name == "smolvlm":
        videos = transformers.SmolVLMVideoProcessor()
        processor = transformers.SmolVLMProcessor(
            transformers.SmolVLMImageProcessor(**sizes), video_processor=videos, **shared
        )
    else:
        processor = transformers.Idefics3Processor(transformers.Idefics3ImageProcessor(**sizes), **shared)
    return processor, {
        "text_config": {"model_type": "llama"} | GROUPED | ids_of(tokenizer),
        "vision_config": encoder,
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "pad_token_id": 0,
    }


def _qwen_parts(name):
    marks = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
    marks |= {"image": "<|image_pad|>", "video": "<|video_pad|>"}
    tokenizer = byte_tokenizer(marks.values())
    images = transformers.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 256, "longest_edge": 2048})
    processor_class = {"qwen2_vl": transformers.Qwen2VLProcessor, "qwen2_5_vl": transformers.Qwen2_5_VLProcessor}
    videos = (transformers.Qwen2VLVideoProcessor if name in processor_class else transformers.Qwen3VLVideoProcessor)()
    template = parts_template("<|vision_start|><|image_pad|><|vision_end|>")
    processor = processor_class.get(name, transformers.Qwen3VLProcessor)(
        images, tokenizer, videos, chat_template=template
    )

    encoder = {"depth": 2, "num_heads": 2, "patch_size": 4}
    later = {"hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 32}
    encoder |= {
        "qwen2_vl": {"embed_dim": 16, "hidden_size": 32},
        "qwen2_5_vl": later | {"window_size": 16, "fullatt_block_indexes": [1]},
        "qwen3_vl": later | {"num_position_embeddings": 36, "deepstack_visual_indexes": [0]},
        "qwen3_5": later | {"num_position_embeddings": 36},
    }[name]
    text = SHAPE | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [4, 2, 2]}}
    return processor, {
        "text_config": (DELTA_NET if name == "qwen3_5" else text) | ids_of(tokenizer),
        "vision_config": encoder,
        **{f"{key}_token_id": tokenizer.convert_tokens_to_ids(token) for key, token in marks.items()},
    }
