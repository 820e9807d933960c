"""Our own way to load a model, train it a little and export it."""

import functools

import torch

from core.kinds import KINDS
from core.recipe.loading import override_recipe
from core.recipe.schema import Recipe
from core.stored.run_folder import RunFolder
from tests.support.jobs import train_job
from tests.support.packs import CPU_FP32, ROWS, packed
from trainer.export.export import Exporter
from trainer.models.factory import FromPretrained
from trainer.models.pretrained import open_pretrained

CPU = torch.device("cpu")
ANSWERED_ROWS = [(prompt, [each or "no" for each in responses], image) for prompt, responses, image in ROWS]


@functools.cache
def proved(folder):
    return open_pretrained(folder, Recipe().model).computation


class Ours:
    def __init__(self, folder, kind="rm", *overrides, computation=None):
        self.kind, self.recipe = kind, override_recipe(CPU_FP32, overrides)
        self.pretrained = open_pretrained(folder, self.recipe.model, computation or proved(folder))
        factory = FromPretrained(self.pretrained, self.recipe, CPU)
        self.model = factory.policy() if KINDS[kind].trains_policy else factory.scorer()
        self.network = self.model.network.eval()

    def values(self, rows=None):
        """A scorer's scores, or a policy's log-probabilities."""
        if KINDS[self.kind].trains_policy:
            return self.network(packed(self.pretrained, rows or ANSWERED_ROWS, with_targets=True)).log_probs
        return self.network(packed(self.pretrained, rows or ROWS)).scores

    def trained(self):
        return [each for each in self.network.parameters() if each.requires_grad]

    @torch.no_grad()
    def nudge(self):
        for parameter in self.trained():
            parameter += 0.03 * torch.randn_like(parameter)
        return self

    def export(self, root):
        run = RunFolder(root)
        run.work.mkdir(parents=True)
        job = train_job(self.kind, self.recipe)
        Exporter(job, run, self.pretrained, self.model).export(run.model, steps=1, evaluation=None)
        return run
