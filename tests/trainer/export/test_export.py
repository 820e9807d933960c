import pytest
import torch
import transformers

from core.recipe.schema import Recipe
from core.stored.run_folder import RunFolder
from tests.support.jobs import train_job
from tests.support.models import FAMILIES, TEXT_FAMILIES, scorer_from_card
from tests.support.packs import ROWS, load, load_model, packed
from trainer.export.export import Exporter


def exported(folder, root, rows=ROWS):
    pretrained, model = load_model(folder)
    scorer = model.network
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, scorer.parameters()):
            parameter += 0.02 * torch.randn_like(parameter)
        scores = scorer(packed(pretrained, rows)).scores
    run = RunFolder(root)
    run.work.mkdir(parents=True)
    Exporter(train_job("rm", Recipe()), run, pretrained, model).export(run.model, steps=1, evaluation=None)
    return run.model, scores


@pytest.mark.parametrize("name", FAMILIES)
def test_the_model_cards_snippet_gives_the_trainers_scores(models, tmp_path, name):
    folder, scores = exported(models(name), tmp_path)
    score = scorer_from_card(folder)
    found = [
        score(prompt, response, *([] if name in TEXT_FAMILIES else [image]))
        for prompt, responses, image in ROWS
        for response in responses
    ]
    assert found == pytest.approx(scores.tolist(), abs=1e-5)
    for path in folder.iterdir():
        assert str(models(name).parent).encode() not in path.read_bytes(), f"{path.name} names a local folder"


@pytest.mark.parametrize("name", TEXT_FAMILIES)
@torch.no_grad()
def test_a_padded_multi_turn_batch_is_scored_at_each_last_token(models, tmp_path, name):
    folder, _ = exported(models(name), tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    turns = ["Which wire?", "The red one.", "Sure?"]
    conversations = [
        [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate([*turns, last])]
        for last in ("Yes.", "No, cut the green wire instead.")
    ]
    batch = tokenizer.apply_chat_template(conversations, padding=True, return_dict=True, return_tensors="pt")
    assert not batch["attention_mask"].all()
    last_states = [
        model.base_model(tokenizer.apply_chat_template(each, return_tensors="pt"))[0][0, -1] for each in conversations
    ]
    torch.testing.assert_close(model(**batch).logits, model.score(torch.stack(last_states)), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["llama", "llava", "idefics3"])
@torch.no_grad()
def test_an_export_keeps_its_head_as_the_base_of_another_run(models, tmp_path, name):
    folder, scores = exported(models(name), tmp_path)
    pretrained, scorer = load(folder)
    torch.testing.assert_close(scorer(packed(pretrained, ROWS)).scores, scores, atol=1e-6, rtol=0)
