"""Keeps DPO's reference log-probabilities in the cache, for resumes and for later runs."""

from contextlib import suppress
from dataclasses import asdict

from core.data.schedule import Schedule
from core.protocol.run_folder import REFERENCE_NAME
from harness.host.cache import Cache, cache_key
from harness.host.input_files import InputFile
from harness.training.inputs import RunInputs
from harness.training.journal import Journal


def find_reference(journal: Journal, inputs: RunInputs, cache: Cache) -> list[InputFile]:
    folder = cache.find(_key(journal, inputs)) if journal.receipt.kind == "dpo" else None
    return cache.files(folder, REFERENCE_NAME) if folder else []


def keep_reference(journal: Journal, inputs: RunInputs, cache: Cache) -> None:
    """Moves the reference log-probabilities into the cache, if the trainer computed them."""
    if any(journal.run.reference.glob("*.json")):
        with suppress(OSError):  # a full cache must not fail a run that has trained
            cache.adopt(_key(journal, inputs), journal.run.reference)


def _key(journal: Journal, inputs: RunInputs) -> str:
    """Returns a key over everything that could change the reference log-probabilities, even by one bit.

    The learning rate, the loss and the number of epochs cannot, so they are left out.
    """
    recipe, attempt = journal.recipe, journal.attempt
    first_epoch = Schedule(recipe, inputs.tokens.preparation.splits["train"].counts.used).steps_per_epoch
    batches = recipe.train.seed, recipe.train.batch_rows, min(first_epoch, journal.steps_planned)
    network = [file.sha256 for file in inputs.model_files], recipe.train.precision, recipe.lora.quantize
    conditions = attempt.environment.result_values(), asdict(attempt.execution)
    return cache_key("reference", inputs.tokens.key, batches, network, conditions)
