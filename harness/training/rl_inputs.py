"""The inputs that only an RL run has: its scorers, and the examples of its SFT term."""

from collections.abc import Iterator
from contextlib import contextmanager

from core.architectures.table import is_multimodal
from core.base.errors import BadInput
from core.data.reader import SampleReader
from core.protocol.evidence import ErrorRates, describe_errors, supports_claims
from core.protocol.job import Signal, scorer_folder
from core.protocol.preparation import Preparation
from core.recipe.schema import Recipe
from core.recipe.sources import logical_name
from harness.console.reporter import Reporter
from harness.console.units import plural
from harness.data.staging import GatheredData, RecordedData, gather_data
from harness.data.usable_rows import refuse_unusable_data
from harness.estimates.companions import Config, Inspect, RlModels
from harness.estimates.model_facts import note_facts
from harness.host.cache import Cache
from harness.host.input_files import InputFile
from harness.inputs.scorers import ensemble_for_role, find_for_role, named_scorers
from harness.receipts.record import ScorerRecord
from harness.training.journal import Journal
from harness.training.resume.checks import check_inputs

ScorerInputs = dict[str, list[InputFile]]
"""Each scorer's files, by its folder."""


def find_rl_models(journal: Journal, policy: Config, reporter: Reporter) -> RlModels:
    recipe, revisions = journal.recipe, _revisions(journal)
    scorers = {
        role: [(name, find_for_role(role, name, reporter, revisions).config) for name in names]
        for role, names in named_scorers(recipe).items()
    }
    return RlModels(journal.receipt.kind, recipe, policy, scorers)


def _revisions(journal: Journal) -> dict[str, str]:
    """Returns the commits of the hub's scorers that an earlier attempt, or the run that gave the recipe, used."""
    if journal.expected:
        return journal.expected.record.scorer_revisions
    return journal.origin.scorer_revisions if journal.origin else {}


def refuse_text_only_scorers(models: RlModels, data: GatheredData) -> None:
    if any(split.counts.images for split in data.staged.splits.values()):
        for role, members in models.scorers.items():
            for name in (name for name, config in members if not is_multimodal(config)):
                raise BadInput(
                    f"the prompts have images, and the {role}.model {name} reads only text.",
                    "Use a vision model as the scorer, or set data.columns.image=null to leave the images out.",
                )


def verify_scorers(journal: Journal, models: RlModels, inspect: Inspect, reporter: Reporter) -> ScorerInputs:
    """Hashes the scorers, and records them in the journal as inputs, as parents and as the job's signals."""
    recipe, files, records = journal.recipe, {}, []
    # A scorer's receipt is not among the run's inputs, so a resume or a replay goes by what the run recorded of it.
    earlier = journal.expected.record.scorers if journal.expected else None
    recorded = {each.inputs: each.is_at_chance for each in earlier or ()}
    reporter.stage("Hashing the scorers")
    for role, facts in models.scorer_facts(inspect).items():
        ensemble, members = ensemble_for_role(role, recipe, recipe.train.seed, reporter, _revisions(journal)), []
        for index, (scorer, member, own) in enumerate(zip(ensemble.scorers, ensemble.members, facts, strict=True)):
            name, folder = logical_name(scorer.name), scorer_folder(role, index)
            note_facts(own, name, reporter)
            files[folder] = scorer.files
            journal.add_inputs(f"scorers/{folder}", scorer.files)
            record = ScorerRecord(
                role=role, name=name, inputs=f"scorers/{folder}", parent=scorer.parent, revision=scorer.revision
            )
            if role == "cost":
                record.is_at_chance = recorded.get(record.inputs, member.error_rates.is_at_chance)
            records.append(record)
            rates = member.error_rates.model_copy(update={"is_at_chance": record.is_at_chance})
            changes = {"name": name, "computation": own.computation, "error_rates": rates}
            members.append(member.model_copy(update=changes))
        if role == "cost":
            _note_errors([each.error_rates for each in members], reporter)
        journal.signals[role] = Signal(members=members, ensemble=ensemble.rule, bits=recipe.rl.scorer_bits)
    check_inputs(journal, "scorers")
    journal.receipt.record.scorers = journal.receipt.record.scorers or records
    return files


def _note_errors(members: list[ErrorRates], reporter: Reporter) -> None:
    errors = " ".join(describe_errors(members))
    if supports_claims(members):
        reporter.note(errors)
    else:
        reporter.note(
            f"warning: {errors} So the cost limit may not limit harm, and this run will make no claim of safety. "
            "Train the cost model on more or cleaner rows, and hold out more of them."
        )


def refuse_overflows(preparation: Preparation, recipe: Recipe) -> None:
    """A policy could outgrow such a scorer, and then say what it likes."""
    splits = preparation.splits.values()
    tightest = min((each.tightest for each in splits if each.tightest), key=lambda each: each.room, default=None)
    if tightest and recipe.data.too_long != "drop":
        prompts, new = plural(sum(each.overflows for each in splits), "prompt"), recipe.generation.max_new_tokens
        raise BadInput(
            f"a response of generation.max_new_tokens={new} would be too long for a scorer, with {prompts}.\n"
            + tightest.problem,
            f"Set generation.max_new_tokens={tightest.room}, or use a scorer with a longer context. "
            "data.too_long=drop leaves those prompts out.",
        )


def choose_critics(journal: Journal, preparation: Preparation, reporter: Reporter) -> None:
    starts: dict[str, str] = {}
    for role, signal in journal.signals.items() if journal.receipt.kind == "ppo" else ():
        if role != "gold":
            reason, name = preparation.why_new_critic.get(role), signal.members[0].name
            signal.starts_critic, starts[role] = not reason, "policy" if reason else "scorer"
            start = f"the policy, with a new head. It cannot start from {name}, as {reason}" if reason else name
            reporter.note(f"The {role} critic starts from {start}.")
    journal.receipt.record.critics = starts or None


def gather_sft_data(
    journal: Journal, recorded: RecordedData, takes_images: bool, cache: Cache, reporter: Reporter
) -> GatheredData:
    recipe = journal.recipe.for_sft_term()
    with about_sft_data():
        data = gather_data(SampleReader("sft", recipe, takes_images), journal.run.work, cache, reporter, recorded)
        refuse_unusable_data(data.staged, None, recipe)
    return data


@contextmanager
def about_sft_data() -> Iterator[None]:
    """The examples are read as another recipe's data.train, so an error must be told to name the user's key."""
    try:
        yield
    except BadInput as error:
        problem = error.problem.replace("data.train", "data.sft")
        is_about_columns = "data.columns" in problem + error.hint
        hint = (
            "data.columns applies only to the prompts, so change this file itself." if is_about_columns else error.hint
        )
        raise BadInput(problem if "data.sft" in problem else f"data.sft: {problem}", hint) from error
