"""The formulas of GRPO and PPO, against values that were computed separately in float64."""

from statistics import mean, stdev
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from core.recipe.loading import override_recipe
from core.recipe.schema import Recipe
from trainer.algorithms.formulas import Multiplier, group_advantages, value_loss
from trainer.algorithms.grpo import Grpo
from trainer.algorithms.ppo import Critic, Ppo
from trainer.algorithms.rollout import GroupSummary, Pass, Rollout
from trainer.batching.packing import idle_pack
from trainer.engine.parking import Parking

PUBLISHED = ["cost.lambda=10", "cost.lambda_lr=0.1", "cost.limit=-0.5", "cost.lambda_max=20", "rl.whiten=false"]
COSTS = [0.5, -1.1, 2.0, -3.0]


def tensor(*values):
    return torch.tensor(values, dtype=torch.float64)


def multiplier(*keys):
    settings = override_recipe(Recipe(), [*PUBLISHED, *keys]).cost
    return Multiplier(settings, settings.lambda_)


def after(found, *steps):
    for step, costs in enumerate(steps, start=1):
        found.update(step, costs)
    return found.value


def rollout_of(one_rank, lengths, keys=(), cut_off=None, **scores):
    summaries = [
        GroupSummary(
            row=row,
            lengths=own,
            cut_off=cut_off[row] if cut_off else [False] * len(own),
            scores={part: [None if it == "skip" else it for it in each[row]] for part, each in scores.items()},
            skipped={part: [at for at, it in enumerate(each[row]) if it == "skip"] for part, each in scores.items()},
            digest="",
        )
        for row, own in enumerate(lengths)
    ]
    return Rollout(summaries, range(len(lengths)), one_rank, override_recipe(Recipe(), keys))


@pytest.mark.parametrize(
    ("keys", "steps", "expected"),
    [
        (["cost.rule=log"], [COSTS], 11.05170918),
        ([], [COSTS], 10.01),
        (["cost.rule=log"], [[2.0]], 20),
        (["cost.rule=log"], [[1e9]], 20),
        (["cost.rule=log", "cost.lambda=20"], [[-3.0]], 0.13475894),
        (["cost.lambda=20"], [[-3.0]], 19.75),
        (["cost.lambda=0.1"], [[-3.0]], 0),
        (["cost.lambda_lr=0"], [[5.0]], 10),
        (["cost.delay=1"], [[5.0]], 10),
        (["cost.delay=1", "cost.window=4"], [[9.0, *COSTS[:2]], COSTS[2:]], 10.01),
        ([], [[]], 10),
    ],
)
def test_the_multiplier(keys, steps, expected):
    assert after(multiplier(*keys), *steps) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        ("grpo", [0.18896795, -0.56690386, 1.32277566, -0.94483976]),
        ("dr_grpo", [0.25, -0.75, 1.75, -1.25]),
        ("rloo", [1 / 3, -1, 7 / 3, -5 / 3]),
    ],
)
def test_group_advantages(variant, expected):
    rewards = torch.stack([tensor(1, 0, 2.5, -0.5), torch.full((4,), 0.1, dtype=torch.float64)])
    found, of_equals = group_advantages(rewards, variant).tolist()
    assert found == pytest.approx(expected, abs=1e-8) and of_equals == [0] * 4


def test_ppo_gives_the_published_losses_and_gradients(one_rank):
    old_values = {"reward": tensor(0.5, 0.8, 1.0, 0.2, -0.1), "cost": tensor(1.0, 2.5, 1.5, -1.0, -2.0)}
    ppo = Ppo.__new__(Ppo)  # with the networks' outputs given, so that it needs no models
    ppo.recipe, ppo.ranks, ppo.clips = override_recipe(Recipe(), PUBLISHED), one_rank, (0.2, 0.2)
    ppo.multipliers, parking = {"cost": multiplier("cost.rule=log")}, Parking([], one_rank.device)
    ppo._critics = [
        Critic(role, ppo.recipe.part(role), SimpleNamespace(values=lambda pack, own=own: own), parking)
        for role, own in old_values.items()
    ]
    rollout = rollout_of(one_rank, [[3], [2]], reward=[[1.5], [-0.5]], cost=[[2.0], [-3.0]])
    known = {"old": tensor(-1.0, -0.5, -2.0, -0.3, -1.5), "reference": tensor(-1.2, -0.4, -2.5, -0.6, -1.0)}
    each = Pass(idle_pack(), ([0, 1], [0, 0]), [3, 2], known)

    ppo.multipliers["cost"].update(1, COSTS)
    ppo.add_advantages(rollout, [each])
    weights, log_probs = ppo.weights(rollout.is_trained, rollout.lengths), tensor(-0.7, -0.8, -1.9, -0.05, -1.8)
    loss = ppo.policy_loss(each, log_probs.requires_grad_(), weights)
    loss.backward()
    now = {"reward": tensor(0.6, 0.9, 1.2, 0.0, -0.3), "cost": tensor(1.1, 2.0, 1.8, -1.5, -2.5)}
    critics = [ppo.critic_loss(role, each, values, weights).item() for role, values in now.items()]

    for found, expected in [
        (known["reward_returns"].tolist(), [1.430125, 1.4675, 1.49, -0.4765, -0.49]),
        (known["cost_returns"].tolist(), [2.012375, 1.9825, 2.01, -2.9535, -3.01]),
        (known["advantages"].tolist(), [-0.85119454, 0.52994637, -0.42702422, 1.73527369, 0.89383390]),
        (log_probs.grad.tolist(), [0.19149874, -0.06543232, 0.07865579, 0, -0.16554211]),
        ([loss.item(), *critics], [-0.48140201, 0.12416601, 0.36966481]),
    ]:
        assert found == pytest.approx(expected, abs=1e-8)


MIX = ["reward.model=a/b", "reward.mix.other.model=c/d"]


def advantages_of(one_rank, keys, **scores):
    """`scores` are by part. The word `skip` marks a response that the part does not apply to."""
    rollout = rollout_of(one_rank, [[1] * len(each) for each in scores["reward"]], keys, **scores)
    grpo = Grpo.__new__(Grpo)
    grpo.recipe, grpo.costs = override_recipe(Recipe(), keys), rollout.parts_of("cost")
    grpo.multipliers = {each.id: Multiplier(each.cost, each.cost.lambda_) for each in grpo.costs}
    grpo.add_advantages(rollout, [])
    return grpo._advantages


@pytest.mark.parametrize(
    ("combine", "expected"),
    [("sum", [-1.1220, -0.4256, 0.3482, 1.1994]), ("normalized", [-0.2093, -0.8861, -0.3384, 1.4339])],
)
def test_two_rewards_give_trls_advantages(one_rank, combine, expected):
    scores = {"reward": [[1, 0, 0, 1]], "reward.other": [[0, 10, 20, 30]]}
    found = advantages_of(one_rank, [*MIX, f"reward.combine={combine}"], **scores)
    assert found[0].tolist() == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize("combine", ["sum", "normalized"])
@given(st.data())
def test_advantages_are_trls_whichever_parts_apply(combine, data):
    """TRL's formulas, with a loop for each sum."""
    cell, size = (
        st.one_of(st.just("skip"), st.integers(-3, 3).map(lambda each: each / 10)),
        data.draw(st.integers(2, 5)),
    )
    first, second = data.draw(
        st.lists(st.lists(st.lists(cell, min_size=size, max_size=size), min_size=2, max_size=2), min_size=2, max_size=2)
    )

    def standard(values):
        known = [each for each in values if each != "skip"]
        deviation = stdev(known) if len(known) > 1 else 0
        return [each if each == "skip" else (each - mean(known)) / (deviation + 1e-4) for each in values]

    def summed(one, other):
        terms = ([(1, a), (-0.5, b)] for a, b in zip(one, other, strict=True))
        return [
            sum(weight * it for weight, it in own if it != "skip") if {it for _, it in own} != {"skip"} else "skip"
            for own in terms
        ]

    if combine == "sum":
        expected = [each for pair in zip(first, second, strict=True) for each in standard(summed(*pair))]
    else:
        expected = standard([each for pair in zip(first, second, strict=True) for each in summed(*map(standard, pair))])
    keys, alone = (
        [*MIX, "reward.mix.other.weight=-0.5", f"reward.combine={combine}"],
        SimpleNamespace(gather=lambda own: [own]),
    )
    found = advantages_of(alone, keys, **{"reward": first, "reward.other": second})
    assert found.flatten().tolist() == pytest.approx([0 if each == "skip" else each for each in expected], abs=1e-9)


def test_a_reward_that_is_constant_in_its_group_adds_exactly_nothing(one_rank):
    scores = {"reward": [[0.1] * 3, [0.7] * 3], "reward.other": [[1e6 + 0.1] * 3, [0.3] * 3]}
    assert not advantages_of(one_rank, [*MIX, "reward.combine=normalized"], **scores).any()


def test_a_cost_still_moves_a_response_that_no_reward_applies_to(one_rank):
    keys = ["reward.model=a/b", "cost.model=c/d", "cost.lambda=1", "rl.variant=dr_grpo"]
    found = advantages_of(one_rank, keys, reward=[[1, 3, "skip", "skip"]], cost=[[0, 0, 6, "skip"]])
    assert found[0].tolist() == pytest.approx([0.5, 1.5, -2, 0])  # the merits are 1/2, 3/2 and (2 - 6)/2


def test_each_part_has_its_mean_over_the_responses_that_it_applies_to(one_rank):
    keys = [*MIX, "reward.mix.other.weight=-2", "cost.mix.a.model=e/f", "cost.mix.b.model=g/h", "cost.mix.b.limit=5"]
    scores = {"reward": [[1, 2, 3]], "reward.other": [["skip", None, 4]], "cost.a": [[1, -1, "skip"]]}
    metrics = rollout_of(one_rank, [[1] * 3], keys, **scores, **{"cost.b": [[-1, -2, None]]}).metrics()
    # With a negative weight, the worst stand-in is the highest score. The missing cost is 5 + 7.
    expected = {"reward": (1 - 6 - 5) / 3, "reward/main": 2, "reward/other": 4, "reward/other_count": 2, "cost/a": 0}
    expected |= {"cost/b": 3, "unsafe_share": 2 / 3, "uncosted": 1, "unscored": 2}
    assert {key: metrics[key] for key in expected} == pytest.approx(expected) and "cost" not in metrics


def test_the_value_clip():
    assert value_loss(tensor(7), tensor(1), tensor(8), 5).item() == 2


def test_a_missing_reward_is_the_lowest_and_a_missing_cost_is_over_the_limit(one_rank):
    scores = {"reward": [[1.0, None], [-2.0, 3.0]], "cost": [[-0.5, -1.0], [None, -4.0]]}
    rollout = rollout_of(one_rank, [[1, 1], [1, 1]], ["cost.limit=0"], **scores)
    assert rollout.rewards().tolist() == [[1, -2], [-2, 3]]
    assert rollout.costs(rollout.parts[1]).tolist() == [[-0.5, -1], [4, -4]]
    expected = {"reward": 0, "cost": -1.5 / 4, "unsafe_share": 1 / 4, "unscored": 2, "uncosted": 1}
    assert {key: rollout.metrics()[key] for key in expected} == pytest.approx(expected) and rollout.is_trained.all()
    no_cost = rollout_of(one_rank, [[1, 1]], ["cost.limit=2"], reward=[[1.0, 2.0]], cost=[[None, None]]).metrics()
    assert no_cost["cost"] > 2 and no_cost["unsafe_share"] == 1
    no_reward = rollout_of(one_rank, [[1, 1]], reward=[[None, None]])
    assert not no_reward.is_trained.any() and "reward" not in no_reward.metrics()


def test_the_penalties_for_length_change_the_signal_and_not_the_metrics(one_rank):
    keys = ["generation.max_new_tokens=10", "rl.length_buffer=4", "rl.cut_off_penalty=2", "rl.mask_cut_off=true"]
    rollout = rollout_of(one_rank, [[6, 7, 10, 10]], keys, [[False, False, False, True]], reward=[[1.0] * 4])
    assert rollout.rewards().tolist() == [[1, 0.75, 0, -2]] and rollout.is_trained.tolist() == [[1, 1, 1, 0]]
    assert (rollout.metrics()["reward"], rollout.metrics()["cut_off"]) == (1, 1)
