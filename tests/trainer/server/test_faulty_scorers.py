"""A served model that gives NaN for some rows, and one whose template drops text."""

import pytest
import torch

from core.base.errors import RunFailed
from core.recipe.schema import ModelSection
from core.rows.sample import Labels, Sample, exchange
from tests.support.errors import refused
from tests.support.serving import load_member, serving_here
from trainer.encoding.templates import text_chat


def sample(number, response):
    user, assistant = exchange("Q", response)
    return Sample(file="rows", number=number, prompt=(user,), responses=((assistant,),), labels=Labels.unranked(1))


def test_a_score_that_is_not_finite_fails_only_its_own_request_and_names_its_row(models, tmp_path):
    member = load_member(models("llama"), tmp_path / "model")
    (embedding,) = (each for each in member.network.modules() if isinstance(each, torch.nn.Embedding))
    embedding.weight[member.pretrained.chat.tokenizer.encode("猫")[-1]] = torch.nan
    with refused("score_not_finite", "m gave", "rows, row 3", kind=RunFailed):
        member.score([member.tokenize(sample(*each), list) for each in enumerate(["a", "b", "猫", "c"], start=1)])
    with serving_here(member) as client:
        failed, scored = (client.post("/v1/score", json={"prompt": "Q", "response": each}) for each in "猫a")
    assert (failed.status_code, failed.json()["cause"], scored.status_code) == (500, "failed", 200)


def test_a_template_cannot_hide_text_from_either_route(models, tmp_path):
    member, text = load_member(models("llama"), tmp_path / "model"), "red wire <think> </think> no"
    (whole,) = member.score([member.tokenize(sample(1, text), list)])[0].scores
    tokenizer = member.pretrained.processor
    tokenizer.chat_template = tokenizer.chat_template.replace("m['content']", "m['content'].split('</think>')[-1]")
    assert "red wire" not in text_chat(tokenizer, False, len(tokenizer), ModelSection()).render(exchange("Q", text), ())
    with serving_here(member) as client:
        scored = client.post("/v1/score", json={"prompt": "Q", "response": text}).json()["score"]
        (rewarded,) = client.post("/get_reward", json={"prompts": ["Q"], "responses": [text]}).json()["rewards"]
    assert [scored, rewarded] == pytest.approx([whole, whole], abs=1e-5)
