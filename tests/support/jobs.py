"""Jobs as the harness would write them, for tests that run a part of the trainer alone."""

from core.protocol.job import TrainJob


def train_job(kind, recipe, **fields):
    return TrainJob(kind=kind, recipe=recipe, **{"invocation": "", "base_model": {}, "hub_model": None} | fields)
