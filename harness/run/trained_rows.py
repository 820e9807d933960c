"""Works out, before a run trains, which rows each of its steps will use, and which its parents used."""

import math
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from core.base.documents import Document
from core.recipe.schema import Recipe
from core.rows.balancing import minibatches_of
from core.rows.examples import Examples
from core.rows.sample import read_samples
from core.rows.schedule import Schedule
from core.stored.run_folder import TRAINED_ROWS
from core.stored.trained_rows import ParentRows, TrainedRows
from harness.data.row_hashes import RowHashes, by_step, first_uses, hash_row
from harness.data.staging import GatheredData, Prepared
from harness.host.cache import Cache, cache_key
from harness.host.input_files import guard_of
from harness.inputs.model import ModelFiles
from harness.launch.request import Request
from harness.provenance.training_history import TrainingHistory
from harness.report.reporter import Reporter
from harness.run.inputs import RunInputs
from harness.run.journal import Journal


def row_records(
    request: Request, journal: Journal, inputs: RunInputs, base: ModelFiles | None, cache: Cache, reporter: Reporter
) -> dict[Path, Document]:
    """Returns the records to write, by their paths."""
    run = journal.run
    if run.node:
        return {}
    reporter.stage("Recording which rows are trained on")
    records: dict[Path, Document] = {run.trained_rows: _cached_rows(journal, inputs, cache)}
    needs_parents = not request.replay and not run.parent_rows.exists()
    if base and needs_parents and (parents := TrainingHistory(reporter).of_base(base)):
        records[run.parent_rows] = ParentRows(parents=parents)
    return records


def _cached_rows(journal: Journal, inputs: RunInputs, cache: Cache) -> TrainedRows:
    """Hashing takes as long as reading the rows, which a resume or a run with another learning rate is spared."""
    recipe = journal.recipe
    order = recipe.train.model_dump(mode="json"), recipe.rl.epochs, recipe.rl.minibatches
    tokens = inputs.tokens.key, inputs.sft and inputs.sft[1].key
    key = cache_key("trained", tokens, order, journal.attempt.source.sha256)
    if (folder := cache.find(key)) is None:
        folder = cache.new_folder()
        _trained_rows(recipe, inputs).write(folder / TRAINED_ROWS)
        folder = cache.publish(key, folder)
    return TrainedRows.read(folder / TRAINED_ROWS)


def _trained_rows(recipe: Recipe, inputs: RunInputs) -> TrainedRows:
    rows = _hashes_of_examples(inputs.data, inputs.tokens)
    schedule = Schedule(recipe, len(rows))
    own = first_uses(rows, map(schedule.rows_of, range(1, schedule.steps + 1)))
    if not inputs.sft:
        return by_step(own)
    sft = _hashes_of_examples(*inputs.sft)
    both = zip_longest(own, first_uses(sft, _sft_rows(schedule, len(sft))), fillvalue=list[RowHashes]())
    return by_step(prompts + examples for prompts, examples in both)


def _hashes_of_examples(data: GatheredData, tokens: Prepared) -> list[RowHashes]:
    """The examples are the staged rows in order, less those that tokenizing dropped, with their copies and parts."""
    hashes: list[RowHashes] = []
    with guard_of([*data.rows, *tokens.examples]):
        examples = Examples(tokens.folder / "train.arrow")
        for sample in read_samples(data.folder / "train.jsonl"):
            own = hash_row(sample)
            while len(hashes) < len(examples) and examples.row(len(hashes)).place == sample.place:
                hashes += [own] * sample.copies
    assert len(hashes) == len(examples)
    return hashes


def _sft_rows(prompts: Schedule, count: int) -> Iterator[list[int]]:
    """Yields the rows of RL's SFT term in each step. As in `PromptLoader`, each update takes one batch of them."""
    recipe, rl = prompts.recipe, prompts.recipe.rl
    sft = Schedule(recipe.changed("train", batch_rows=math.ceil(recipe.train.batch_rows / rl.minibatches)), count)
    for step in range(1, prompts.steps + 1):
        first = (step - 1) * rl.epochs * rl.minibatches + 1
        updates = rl.epochs * len(minibatches_of(prompts.rows_of(step), rl.minibatches))
        yield [row for update in range(first, first + updates) for row in sft.rows_of(update)]
