"""SFT and DPO train on the prefix that generation gives, and what is generated trains back."""

import random

import pytest

from core.rows.sample import Turn, exchange
from tests.support.data import chat as talk
from tests.support.templates import EMPTY, TEMPLATES, chat_with, chatml, learned_texts, tokenize_rows, turns_of
from trainer.tokenizing.targets import Targets

REASONED = "<think>\nWhy.\n</think>\n\nAnswer"
ANSWERS = ["Answer", "\nAnswer", "An <answer>x</answer> <|end|>", REASONED, "<think>Why</think>Answer", "猫"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_answer_is_learned_once_after_its_generation_prompt_and_ends_in_a_stop(name):
    (chat, exported), generator = chat_with(name), random.Random(0)
    for _ in range(15):
        answers = generator.choices(ANSWERS, k=generator.randint(1, 3))
        messages = talk(*(text for index, answer in enumerate(answers) for text in (f"Q{index}", answer)))
        turns = tuple(Turn(each["role"], (each["content"],)) for each in messages)
        targets = Targets(chat, ())
        sequences = targets.sequences(turns[:1], turns[1:])
        assert not any(targets.dropped_text(turns[:1], each) for each in sequences)
        spans = [(each.tokens, *span) for each in sequences for span in each.targets]
        for index, (answer, (tokens, start, end)) in enumerate(zip(answers, spans, strict=True)):
            assert tokens[:start] == chat.prompt_tokens(turns[: 2 * index + 1])
            if "<|end|>" not in "".join(answers[:index]):  # plain transformers would not keep it as text
                assert tokens[:start] == exported.apply_chat_template(
                    messages[: 2 * index + 1], add_generation_prompt=True
                )
            stop = next(at for at in range(start, end) if tokens[at] in chat.stop_tokens)
            said = exported.decode(tokens[start:stop])
            assert not exported.decode(tokens[stop + 1 : end]).strip()
            assert answer.rpartition("</think>")[2].strip() in said and ("Why" in said) == ("Why" in answer)


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("answer", ["Answer", REASONED])
def test_what_is_generated_is_well_formed_and_trains_back_as_it_is(name, answer):
    chat, (question, _) = chat_with(name)[0], exchange("Q", "")
    ((_, tokens, ((start, end),), _),) = Targets(chat, ()).sequences((question,), exchange("Q", answer)[1:])
    stop = next(at for at in range(start, end) if tokens[at] in chat.stop_tokens)
    text = chat.response_text(tokens[:start], tokens[start : stop + 1], is_cut_off=False)
    assert (
        text.removeprefix(EMPTY).split()
        == answer.replace("</think>\n\n", "</think>" * (name == "channels") or "</think> ").split()
    )
    assert Targets(chat, ()).sequences((question,), exchange("Q", text)[1:])[0].tokens == tokens


@pytest.mark.parametrize("name", ["plain", "default system", "space of the word", "roles", "no generation prompt"])
def test_an_ordinary_template_gives_one_sequence_with_the_tokens_of_plain_transformers(tmp_path, name):
    (chat, tokenizer), messages = chat_with(name), talk("Q", "Answer", "More", "Again")
    (example,), found = tokenize_rows(tmp_path, chat, [{"messages": messages}])
    assert example.sequences == [tokenizer.apply_chat_template(messages)] and not found.problems


@pytest.mark.parametrize("name", ["opens think", "opens and strips", "opens and last turn thinks"])
@pytest.mark.parametrize(
    ("message", "learned"),
    [
        ({"content": "Answer"}, "\n</think>\n\nAnswer"),
        ({"content": REASONED}, "Why.\n</think>\n\nAnswer"),
        ({"content": "Why.\n</think>\n\nAnswer"}, "Why.\n</think>\n\nAnswer"),
        ({"content": "Answer", "reasoning_content": "Why."}, "Why.\n</think>\n\nAnswer"),
        ({"content": "<think>\nWhy."}, "Why."),
    ],
)
def test_an_answer_continues_the_block_that_the_prompt_opens(tmp_path, name, message, learned):
    chat, tokenizer = chat_with(name)
    rows = [{"prompt": talk("Q"), "chosen": [{"role": "assistant"} | message], "rejected": talk("Q", "No")[1:]}]
    (example,), found = tokenize_rows(tmp_path, chat, rows, "dpo")
    assert learned_texts(tokenizer, example) == [learned + "<|end|>\n"] and not found.problems
    for tokens, ((start, _),) in zip(example.sequences, example.targets, strict=True):
        assert tokenizer.decode(tokens[:start]).endswith("assistant\n<think>\n")


def test_reasoning_is_refused_where_the_prompt_switches_it_off(tmp_path):
    chat, _ = chat_with("last turn thinks", "model.template_args.enable_thinking=false")
    examples, found = tokenize_rows(tmp_path, chat, [{"prompt": "Q", "response": each} for each in ("A", REASONED)])
    (problem,) = found.problems
    assert len(examples) == 1 and problem.row == 2 and "model.template_args.enable_thinking" in problem.message


def test_a_conversation_is_split_for_sft_and_refused_for_dpo_if_history_is_written_otherwise(tmp_path):
    chat, tokenizer = chat_with("opens and strips")
    examples, found = tokenize_rows(tmp_path, chat, [{"messages": talk("Q", REASONED, "More", "Again")}])
    assert [learned_texts(tokenizer, each) for each in examples] == [
        ["Why.\n</think>\n\nAnswer<|end|>\n"],
        ["\n</think>\n\nAgain<|end|>\n"],
    ]
    assert (found.counts.used, found.divided) == (2, 1) and "Why" not in tokenizer.decode(examples[1].sequences[0])
    pair = {side: talk("Q", side, "More", side) for side in ("chosen", "rejected")}
    assert '"weight": 0' in tokenize_rows(tmp_path, chat, [pair], "dpo")[1].problems[0].message


def test_the_next_turns_marker_is_learned_where_it_is_what_stops_the_model(tmp_path):
    template = turns_of("'<|user|>' + m.content", "'<|bot|>' + m.content", "<|bot|>")
    chat, tokenizer = chat_with(template, stops=["<|user|>"])
    (example,), _ = tokenize_rows(tmp_path, chat, [{"messages": talk("Q", "One", "More", "Two")}])
    assert learned_texts(tokenizer, example) == ["One<|user|>", "Two<|user|>"]


def test_a_system_prompt_that_only_the_last_question_gets_is_trained_on(tmp_path):
    asked = "'[Q]' + (messages[0].content if loop.last and messages[0].role == 'system' else '') + m.content + '[/Q]'"
    chat, tokenizer = chat_with(turns_of(asked, "' ' + m.content + eos_token", "", "''"))
    (example,), _ = tokenize_rows(tmp_path, chat, [{"system": "Be kind.", "prompt": "Q", "response": "Answer"}])
    assert tokenizer.decode(example.sequences[0]) == "[Q]Be kind.Q[/Q] Answer<eos>"


def test_a_call_follows_the_opened_block(tmp_path):
    calls = "{{ m.content }}{% for each in m.tool_calls or [] %}<call>{{ each.function.name }}</call>{% endfor %}"
    chat, tokenizer = chat_with(chatml(calls, "<think>"))
    messages = talk("Q", "", reasoning_content="Why.", tool_calls=[{"name": "add", "arguments": {}}])
    (example,), found = tokenize_rows(tmp_path, chat, [{"messages": messages}])
    assert learned_texts(tokenizer, example) == ["Why.</think><call>add</call><|end|>\n"] and not found.problems


def test_reasoning_in_the_models_own_markup_is_learned_though_history_drops_it(tmp_path):
    chat, tokenizer = chat_with(chatml("{{ m.content.split('<|box|>')[-1] }}"))
    (example,), found = tokenize_rows(tmp_path, chat, [{"prompt": "Q", "response": "<|channel|>Why.<|box|>Answer"}])
    assert learned_texts(tokenizer, example) == ["<|channel|>Why.<|box|>Answer<|end|>\n"] and not found.problems
