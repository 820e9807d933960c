"""Whatever its mix of features, a model loads as plain transformers or peft computes it, and so does its export.

tests/transformers_5 runs these on the other stack.
"""

import json

import pytest
import torch
import transformers

from core.architectures.scorer_layouts import head_settings
from core.kinds import KINDS
from core.protocol.findings import Computation
from core.recipe.loading import override_recipe
from tests.support.adapters import as_given_to_trainer
from tests.support.models import scorer_from_card
from tests.support.packs import CPU_FP32, packed, tokens_of
from tests.support.random_models import ROWS, log_probs_of, random_model
from tests.transformers_5.loading import CPU, Ours
from trainer.batching.packing import pack_rows
from trainer.models.factory import FromPretrained
from trainer.models.pretrained import open_pretrained

SEEDS = [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 300))]
NEAR = {"atol": 2e-4, "rtol": 0}


class Loaded(Ours):
    def __init__(self, folder, kind, *overrides):
        self.kind, self.recipe = kind, override_recipe(CPU_FP32, overrides)
        self.pretrained = open_pretrained(folder, self.recipe.model, Computation())
        factory = FromPretrained(self.pretrained, self.recipe, CPU, lambda note: None, KINDS[kind])
        self.model = factory.policy() if kind == "sft" else factory.scorer()
        self.network = self.model.network.eval()

    @torch.no_grad()
    def outputs(self):
        if self.kind != "sft":
            return self.network(packed(self.pretrained, ROWS)).scores
        rows = [[tokens_of(self.pretrained, prompt, each, []) for each in own] for prompt, own, _ in ROWS]
        targets = [[(1, len(each))] for row in rows for each in row]
        return self.network(pack_rows(rows, None, [[] for _ in rows], targets)).token_log_probs


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_model_loads_and_exports_whole(tmp_path, seed):
    theirs = random_model(seed, tmp_path)
    print(theirs.features)
    lora = ["lora.rank=2", "lora.alpha=4"] if seed % 3 == 0 else []
    ours = Loaded(as_given_to_trainer(theirs.folder, tmp_path / "given"), theirs.kind, *lora)
    torch.testing.assert_close(ours.outputs(), theirs.expected, **NEAR)

    trained, run = ours.nudge().outputs(), ours.export(tmp_path / "run")
    assert not torch.allclose(trained, theirs.expected, atol=1e-3)
    assert not head_settings(json.loads((run.model / "config.json").read_text()))
    if theirs.kind == "sft":
        plain = transformers.AutoModelForCausalLM.from_pretrained(run.model, attn_implementation="eager")
        exported = log_probs_of(plain, transformers.AutoTokenizer.from_pretrained(run.model))
    else:
        score = scorer_from_card(run.model)
        exported = torch.tensor([score(prompt, each) for prompt, responses, _ in ROWS for each in responses])
    torch.testing.assert_close(exported, trained, **NEAR)

    torch.testing.assert_close(Loaded(run.model, theirs.kind).outputs(), trained, **NEAR)
    if run.adapter.exists():
        adapted = as_given_to_trainer(run.adapter, tmp_path / "adapted", base=str(theirs.folder))
        torch.testing.assert_close(Loaded(adapted, theirs.kind).outputs(), trained, **NEAR)
