"""The causal language models that the transformers-5 stack has code for. A test compares the list with that stack.

It lets the harness refuse any other type at once, before it builds a runtime or downloads any weights.
"""

_NAMES = """
afmoe apertus apertus1p5_text arcee aria_text axk1 axk2 bailing_hybrid bamba beam bert-generation biogpt bitnet
bloom blt codegen cohere cohere2 cohere2_moe cohere_compass_text cpmant ctrl cwm dbrx deepseek_v2 deepseek_v3
deepseek_v32 deepseek_v4 diffllama doge dory dots1 dots3_note dots3_note_text emu3 ergo ernie4_5 ernie4_5_moe exaone
exaone4 exaone_moe falcon falcon_h1 falcon_mamba flex_olmo flint fuyu gemma gemma2 gemma3 gemma3_text gemma3n
gemma3n_text gemma4 gemma4_assistant gemma4_text gemma4_unified gemma4_unified_assistant gemma4_unified_text git glm
glm4 glm4_moe glm4_moe_lite glm_moe_dsa got_ocr2 gpt-sw3 gpt2 gpt_bigcode gpt_neo gpt_neox gpt_neox_japanese gpt_oss
gptj granite granite_swa granitemoe granitemoe_swa granitemoehybrid granitemoeshared helium hrm_text
hunyuan_v1_dense hunyuan_v1_moe hy_v3 hy_v4 hyperclovax inkling2_loop_text inkling2_text inkling_text internlm3
iquestcoder jais2 jamba jetmoe kimi_linear kolibri1 kolibri1_1 laguna lara_mini lfm2 lfm2_moe lfm3 llama llama4
llama4_text longcat_flash mamba mamba2 mellum mimo_v2_flash minicpm3 minicpm5_moe minimax minimax_m2
minimax_m3_vl_text ministral ministral3 mistral mixtral mllama modernbert-decoder moshi mpt musicgen musicgen_melody
nanochat nemotron nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe openai-gpt opt param2moe persimmon phi phi3
phi4_multimodal phimoe qwen2 qwen2_moe qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next
qwen4 qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text qwen4_text recurrent_gemma rwkv sarvam_mla sarvam_moe
seed_oss smollm3 solar_open stablelm starcoder2 trocr vaultgemma whisper xglm xlnet xlstm youtu zamba zamba2 zaya
"""
CAUSAL_TYPES = frozenset(_NAMES.split())
