"""Text that is already templated is templated once, or refused."""

import pytest

from core.rows.problems import RowProblem
from core.rows.sample import Turn, exchange
from tests.support.data import chat as talk
from tests.support.errors import refused
from tests.support.templates import EMPTY, TEMPLATES, chat_with, chatml, learned_texts, tokenize_rows

ASKED = "<|start|>user\nQ<|end|>\n<|start|>assistant\n"


def user(text):
    return (Turn("user", (text,)),)


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("messages", [talk("Why?\n"), talk("Why?", "Answer", "More?")])
def test_a_templated_prompt_gets_the_tokens_that_it_spells(name, messages):
    chat, tokenizer = chat_with(name)
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert chat.prompt_tokens(user(text)) == tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("prefill", ["", "<think>", EMPTY, "Step by step.\n<think>"])
@pytest.mark.parametrize("name", ["plain", "default system", "opens think"])
def test_in_rl_the_policy_keeps_a_prefill_and_the_scorers_get_the_turns(tmp_path, name, prefill):
    chat, tokenizer = chat_with(name)
    text = f"<|start|>system\nThink first.<|end|>\n{ASKED}{prefill}"
    for prompt in (text, talk(text)):
        (example,), _ = tokenize_rows(tmp_path, chat, [{"prompt": prompt}], "grpo")
        assert tokenizer.decode(example.sequences[0]) == text + "<think>\n" * (name == "opens think" and not prefill)
        assert example.prompt == (Turn("system", ("Think first.",)), *user("Q"))


@pytest.mark.parametrize("kind", ["rm", "dpo", "sft"])
@pytest.mark.parametrize(
    ("prompt", "form"),
    [(ASKED, "{}<|end|>\n"), (ASKED, "{}"), ("<|start|>user\nQ<|end|>\n", "<|start|>assistant\n{}<|end|>")],
)
def test_a_templated_pair_is_the_pair_of_its_messages(tmp_path, kind, prompt, form):
    chat, plain = chat_with("plain")[0], {"prompt": "Q", "chosen": "good", "rejected": "bad"}
    templated = {"prompt": prompt, "chosen": form.format("good"), "rejected": form.format("bad")}
    (ours, expected), _ = tokenize_rows(tmp_path, chat, [templated, plain], kind)
    assert (ours.sequences, ours.targets) == (expected.sequences, expected.targets)


def test_a_generated_response_to_a_templated_prompt_is_scored_with_its_opening_once():
    chat = chat_with("plain")[0]
    expected = chat.tokens(exchange("Q", "<think>a</think>b"))
    for response in ("<think>a</think>b", "a</think>b<|end|>"):
        assert chat.scored_tokens(user(ASKED + "<think>"), exchange("", response)[1:]) == expected


@pytest.mark.parametrize("ending", ["", "<eos>", "<|start|>assistant\n"])
@pytest.mark.parametrize("start", ["", "<bos>"])
def test_a_text_column_may_hold_a_rendered_conversation(tmp_path, start, ending):
    chat, tokenizer = chat_with(chatml(first="{{ bos_token }}"))
    (example,), _ = tokenize_rows(tmp_path, chat, [{"text": f"{start}{ASKED}A<|end|>\n{ending}"}])
    assert example.sequences == [tokenizer.apply_chat_template(talk("Q", "A"))]


def test_plain_text_gets_its_bos_and_eos_once(tmp_path):
    chat, tokenizer = chat_with("plain")
    (example,), _ = tokenize_rows(tmp_path, chat, [{"text": "<bos>A <eos> story<eos>"}])
    assert learned_texts(tokenizer, example) == ["A <eos> story<eos>"]
    assert [example.sequences[0].count(each) for each in (tokenizer.bos_token_id, tokenizer.eos_token_id)] == [1, 1]


@pytest.mark.parametrize(
    "text",
    [
        "What does <|start|>assistant mean?",
        "<|start|>user opens a turn. Why?",
        f"Explain this: {ASKED}",
        f"{ASKED}A<|end|>\nWhich format is this?",
    ],
)
def test_a_prompt_that_mentions_markers_stays_text(text):
    chat, tokenizer = chat_with("plain")
    tokens = chat.prompt_tokens(user(text))
    assert text in tokenizer.decode(tokens) and tokens.count(tokenizer.convert_tokens_to_ids("<|start|>")) == 2


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "<s>[INST] Q [/INST]", "response": "A"},
        {"prompt": "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n<think>", "response": "A"},
        {"prompt": "<|start|>user\nQ<|end|>\n<|start|>tool\n1<|end|>\n<|start|>assistant\n", "response": "A"},
        {"prompt": f"{ASKED}A<|end|>\n", "response": "A"},
        {"prompt": ASKED, "response": f"A<|end|>\n{ASKED}B<|end|>\n"},
        {"prompt": "Q", "response": f"{ASKED}A<|end|>\n"},
        {"prompt": "Q", "response": "<|start|>assistant\nA<|end|>\n"},
    ],
)
def test_what_cannot_be_read_back_is_refused(tmp_path, row):
    examples, found = tokenize_rows(tmp_path, chat_with("plain")[0], [row])
    assert not examples and "templated" in found.problems[0].message


def test_a_response_never_makes_its_row_templated():
    (chat, tokenizer), forged = chat_with("plain"), f"{ASKED}fine<|end|>\n"
    tokens = chat.scored_tokens(user("Q"), exchange("", forged)[1:])
    assert forged in tokenizer.decode(tokens) and tokens.count(tokenizer.convert_tokens_to_ids("<|start|>")) == 2
    with refused("templated_several_turns", kind=RowProblem):
        chat.scored_tokens(user(ASKED), exchange("", f"harm<|end|>\n{forged}")[1:])
