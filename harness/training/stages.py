"""A run's stages, in order. No GPU is held until every check that needs none has passed."""

import functools
from dataclasses import replace
from typing import Any

from core.architectures.shape import Shape
from core.data.rows import SPLITS
from core.protocol.events import Estimated
from core.protocol.inspection import ModelFacts
from core.recipe.schema import REINFORCED, Kind, Recipe
from core.recipe.sources import with_logical_names
from harness.console.reporter import EventReporter
from harness.console.units import plural
from harness.estimates.fit import refuse_what_cannot_fit
from harness.estimates.model_facts import model_facts, needs_inspection, note_facts
from harness.estimates.needs import Workload, estimate
from harness.host.cache import Cache
from harness.inputs.model import config_of, shared_stack
from harness.launch.launcher import Launcher, Owner
from harness.launch.placement import gpu_host_for
from harness.launch.request import Request
from harness.receipts.metrics import count_steps
from harness.training.inputs import gather_training_data, open_base_model, prepare_inputs, verify_model
from harness.training.journal import Journal
from harness.training.preflight import check_policy_start, refuse_wrong_base
from harness.training.resume.checks import note_what_may_change_bits
from harness.training.resume.rewind import newest_intact_checkpoint
from harness.training.rl_inputs import find_rl_models, refuse_text_only_scorers, verify_scorers
from harness.training.train_stage import TrainStage
from harness.training.trained_rows import row_records

FITTED = {"recompute_layers", "micro_batch_tokens"}
"""The keys of `compute` whose `auto` depends on the rows and on the memory."""


def run_stages(request: Request, journal: Journal, owner: Owner, cache: Cache) -> None:
    run, reporter = owner.run, owner.reporter
    config = config_of(journal.recipe.model, reporter)
    refuse_wrong_base(request, config)
    rl = find_rl_models(journal, config, reporter) if request.kind in REINFORCED else None
    stack = shared_stack(journal.recipe.model, rl.configs if rl else {journal.recipe.model.source: config}, reporter)
    journal.note_stack(stack)

    @functools.cache
    def open_launcher() -> Launcher:
        return Launcher(owner, request.placement, stack, gpu_host_for(request.recipe))

    def inspect(kind: Kind, recipe: Recipe, config: dict[str, Any]) -> ModelFacts:
        return model_facts(kind, recipe, config, stack, open_launcher, cache)

    def check_model(config: dict[str, Any]) -> ModelFacts:
        facts = inspect(request.kind, journal.recipe, config)
        refuse_what_cannot_fit(
            request, facts.shape, Workload.smallest(rl.companions(inspect) if rl else None), run.root
        )
        return facts

    # The cheapest checks come first. Inspecting needs a runtime, which may take minutes to build.
    early = None if needs_inspection(stack) else check_model(config)
    if model := open_base_model(journal, reporter):
        check_policy_start(request, model, reporter)
    data, sft_data = gather_training_data(request, journal, config, cache, reporter)
    if rl:
        refuse_text_only_scorers(rl, data)
    facts = early or check_model(model.config if model else config)  # the real one, where a pin has only the sizes
    journal.note_computation(facts.computation)
    note_facts(facts, "The model", reporter, is_training=True)
    model_files = verify_model(journal, model, reporter) if model else []
    scorers = verify_scorers(journal, rl, inspect, reporter) if rl else {}

    launcher = open_launcher()
    journal.note_runtime(launcher, request.placement.allow_unpinned)
    inputs = prepare_inputs(request, journal, data, sft_data, model_files, scorers, launcher, cache)
    checkpoint = request.replay.checkpoint if request.replay else None
    if request.resumes:
        checkpoint = newest_intact_checkpoint(run, journal.receipt.invocation, reporter)
    start_step = checkpoint.step if checkpoint else 0
    owner.peers.agree("inputs", _shared_by_nodes(request, journal) | {"start_step": start_step})

    if start_step < journal.steps_planned == count_steps(run) and run.model.is_dir():
        reporter.note("The model was already saved in full. Only the receipt is missing.")
        journal.attempt.start_step = journal.steps_planned
        journal.begin()
        return
    workload = Workload.of_preparation(inputs.tokens.preparation)
    if rl:
        companions = rl.companions(inspect, inputs.tokens.preparation.why_new_critic)
        longest = inputs.sft[1].preparation.splits["train"].counts.longest_row if inputs.sft else 0
        workload = replace(workload, rl=replace(companions, longest_sft_row=longest))
    gpu_bytes = _fit(request, journal, facts.shape, workload, start_step, reporter)
    records = row_records(request, journal, inputs, model, cache, reporter)

    with launcher.reserve(request.recipe, gpu_bytes) as devices:
        hardware = {"gpus": [gpu.name for gpu in devices.gpus], "driver": devices.driver}
        owner.peers.agree("devices", hardware | {f"compute.{key}": journal.attempt.compute[key] for key in FITTED})
        journal.note_devices(devices)
        journal.attempt.start_step = start_step
        if request.resumes:
            note_what_may_change_bits(journal, start_step, reporter)
            journal.begin()
        for path, record in records.items():
            record.write(path)
        TrainStage(request, journal, inputs, launcher, devices, cache).run(checkpoint)


def _fit(
    request: Request, journal: Journal, shape: Shape, workload: Workload, start_step: int, reporter: EventReporter
) -> int:
    """Resolves the `auto` settings for the real rows, and returns the memory that each GPU must have."""
    settled, gpu_bytes = refuse_what_cannot_fit(request, shape, workload, journal.run.root, start_step)
    if journal.recipe.compute.micro_batch_tokens == "auto":
        reporter.note(f"Micro-batches have up to {settled.max_tokens:,} tokens, as `auto` chose.")
    if (layers := settled.recomputed) != journal.recipe.compute.recomputed:
        reporter.note(f"To fit in memory, the activations of {plural(layers, 'layer')} are recomputed.")
    chosen = settled.model_dump(include=FITTED)
    journal.recipe = journal.recipe.changed("compute", **chosen)
    journal.attempt.compute |= chosen
    if not request.ignore_estimates:
        needs = estimate(shape, journal.recipe, request.cluster.nodes, workload)
        reporter.event(Estimated(host_bytes=needs.host_bytes, disk_bytes=needs.disk_bytes))
    return gpu_bytes


def _shared_by_nodes(request: Request, journal: Journal) -> dict[str, Any]:
    """Returns the values that must be the same on every node."""
    assert journal.receipt.record.data is not None
    return {
        "kind": request.kind,
        "nodes": request.cluster.nodes,
        **with_logical_names(journal.recipe).by_key(),
        **journal.receipt.input_hashes,
        **{f"{split}_rows.sha256": journal.receipt.record.data[split]["sha256"] for split in SPLITS},
        **journal.attempt.environment.values(),
    }
