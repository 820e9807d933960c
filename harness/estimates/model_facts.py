"""Finds a model's sizes, and whether it can share a prefix: by formula on transformers-4.48, else in the runtime."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from core.architectures.scorer_layouts import backbone_config
from core.architectures.shape import shape_of
from core.kinds import RM, SFT, Kind
from core.protocol.findings import ModelFacts
from core.protocol.job import InspectJob, scorer_folder
from core.recipe.schema import LoraSection, Recipe
from core.recipe.signals import Form
from core.stored.run_folder import MODEL_FACTS
from harness.estimates.needs import Companions
from harness.host.cache import Cache, cache_key
from harness.host.code_digests import INSPECTING, code_digest
from harness.host.paths import DEFAULT_STACK, Stack
from harness.launch.launcher import Launcher
from harness.report.reporter import Reporter

Config = dict[str, Any]
Inspect = Callable[[Kind, Recipe, Config], ModelFacts]


def needs_inspection(stack: Stack) -> bool:
    return stack != DEFAULT_STACK


def facts_by_formula(kind: Kind, recipe: Recipe, config: dict[str, Any]) -> ModelFacts:
    return ModelFacts(shape=shape_of(config, kind, recipe.lora))


def model_facts(
    kind: Kind,
    recipe: Recipe,
    config: dict[str, Any],
    stack: Stack,
    open_launcher: Callable[[], Launcher],
    cache: Cache,
) -> ModelFacts:
    """Takes no GPU and reads no weights. It opens a runtime only if the stack needs an inspection."""
    if not needs_inspection(stack):
        return facts_by_formula(kind, recipe, config)
    if recipe.train.precision == "auto":  # `check` takes no device, so it has not chosen one
        recipe = recipe.changed("train", precision="bf16")
    launcher = open_launcher()
    owner = launcher.owner
    settings = (
        recipe.lora.model_dump(),
        recipe.train.precision,
        bool(recipe.compute.gpus),
        recipe.compute.kernels,
        recipe.model.max_image_tokens,
    )
    software = code_digest(owner.source.folder, INSPECTING), stack.lock_sha256, launcher.allows_unpinned
    key = cache_key("model", config, kind.trains_policy, settings, software)
    if launcher.allows_unpinned or (folder := cache.find(key)) is None:
        owner.reporter.stage(f"Checking the architecture {config.get('model_type')} on a small copy")
        launcher.run(InspectJob(kind=kind, recipe=recipe, config=config), {})
        folder = cache.adopt(key, owner.run.model_facts.parent)
    return ModelFacts.read(folder / MODEL_FACTS)


def note_facts(facts: ModelFacts, name: str, reporter: Reporter, is_training: bool = False) -> None:
    if not facts.computation.shares_prefix:
        reporter.note(
            f"{name} is computed unshared, with the prompt again for each response, "
            f"because {facts.computation.why_unshared}."
        )
    if facts.shape.has_experts and is_training:
        reporter.note("The router learns from the task's loss alone: no load-balancing loss is added.")


@dataclass(frozen=True)
class RlModels:
    """The scorers and critics of an RL run. Finding their sizes reads no weights."""

    kind: Kind
    recipe: Recipe
    policy: Config
    scorers: dict[str, list[tuple[str, Config]]]
    """By part, the name and config of each model that is loaded for it."""
    judges: Collection[str] = ()
    """The names of those that keep their LM heads."""
    not_scorers: Collection[str] = ()
    """The parts whose first signal is not a scorer."""

    @property
    def configs(self) -> dict[str, Config]:
        members = {name: backbone_config(config) for each in self.scorers.values() for name, config in each}
        return members | {self.recipe.model.source: self.policy}

    def facts_by_name(self, inspect: Inspect) -> dict[str, ModelFacts]:
        # Asking for quantized layers makes the shape count them. With no rank there are no adapters.
        lora = LoraSection(quantize="nf4" if self.recipe.rl.scorer_bits else None)
        recipe = self.recipe.model_copy(update={"lora": lora})
        return {
            name: inspect(SFT if name in self.judges else RM, _named(recipe, name), backbone_config(config))
            for members in self.scorers.values()
            for name, config in members
        }

    def scorer_facts(self, inspect: Inspect) -> dict[str, list[ModelFacts]]:
        facts = self.facts_by_name(inspect)
        return {part: [facts[name] for name, _ in members] for part, members in self.scorers.items()}

    def critic_bases(self, new_critics: Collection[str] | None = None) -> list[tuple[str, Config]]:
        """Until the tokenizers have been compared, a scorer of the policy's type is taken to read its tokens."""
        bases, own = [], (self.recipe.model.source, self.policy)
        for part in with_critics(list(self.scorers)) if self.kind.has_critics else ():
            name, config = own if part in self.not_scorers else self.scorers[part][0]
            is_new = (
                config.get("model_type") != self.policy.get("model_type")
                if new_critics is None
                else part in new_critics
            )
            bases.append(own if is_new else (name, backbone_config(config)))
        return bases

    def critic_facts(self, inspect: Inspect, new_critics: Collection[str] | None = None) -> list[ModelFacts]:
        recipe = self.recipe.for_critics()
        return [inspect(RM, _named(recipe, name), config) for name, config in self.critic_bases(new_critics)]

    def companions(self, inspect: Inspect, new_critics: Collection[str] | None = None) -> Companions:
        by_role = {role: tuple(each.shape for each in members) for role, members in self.scorer_facts(inspect).items()}
        scorers = tuple(shape for shapes in by_role.values() for shape in shapes)
        # Like a policy, and unlike a scorer, a critic runs its head on every token, from states in fp32.
        critics = tuple(
            replace(facts.shape, vocabulary=facts.shape.width) for facts in self.critic_facts(inspect, new_critics)
        )
        return Companions(scorers, critics, gold=by_role.get("gold", ()))


def with_critics(parts: list[str]) -> list[str]:
    """Returns the ids of the parts that PPO's critics belong to: the first reward, and each cost."""
    return [parts[0], *(each for each in parts if each.partition(".")[0] == "cost")]


def rl_models(kind: Kind, recipe: Recipe, policy: Config, found: Mapping[str, tuple[Form, str, Config]]) -> RlModels:
    """`found` has each signal that is a model, by its folder. A classifier counts once for all its labels."""
    scorers, classifiers, not_scorers = dict[str, list[tuple[str, Config]]](), set[str](), set[str]()
    for part in recipe.parts:
        folders, scorers[part.id] = [scorer_folder(part.id, at) for at in range(len(part.signals))], []
        for form, name, config in (found[folder] for folder in folders if folder in found):
            scorers[part.id] += [(name, config)] * (name not in classifiers)
            classifiers |= {name} if form == "label" else set()
        if folders[0] not in found or found[folders[0]][0] != "scorer":
            not_scorers.add(part.id)
    judges = {name for form, name, _ in found.values() if form == "judge"}
    return RlModels(kind, recipe, policy, scorers, judges, not_scorers)


def _named(recipe: Recipe, name: str) -> Recipe:
    return recipe.changed("model", source=name)
