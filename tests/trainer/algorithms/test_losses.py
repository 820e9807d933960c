import math

import pytest
import torch

from core.recipe.schema import LossSection
from core.rows.sample import Labels
from trainer.algorithms.ranking import ranking_loss, ranking_metrics

SCORES = torch.tensor([[1.5, -0.25, 0, 2], [0.5, 0.75, 0, -3]], dtype=torch.float64).T.flatten()
RATES = [(-3, -1), (1, 3), (0, 2), (-1, 0)]
GRADED = [Labels(harm=(-a, -b), unsafe=(a < 0, b < 0)) for a, b in RATES]
BINARY = [Labels(harm=(1 if a < 0 else -1, 1 if b < 0 else -1), unsafe=(a < 0, b < 0)) for a, b in RATES]
CASES = [("rm", [Labels()] * 4, 0.5836121010), ("cm", GRADED, 1.9880221662), ("cm", BINARY, 1.5711397040)]


@pytest.mark.parametrize(("kind", "labels", "expected"), CASES)
def test_the_reference_values(kind, labels, expected):
    assert ranking_loss(SCORES, labels, LossSection(), kind == "cm").item() / 4 == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(("kind", "labels", "_"), CASES)
def test_losses_and_gradients_stay_finite_at_gaps_of_ten_thousand(kind, labels, _):
    scores = torch.tensor([5e3, -5e3, -5e3, 5e3, 1e4, 0, -1e4, 0], requires_grad=True)
    loss = ranking_loss(scores, labels, LossSection(), kind == "cm")
    loss.backward()
    assert loss.isfinite() and scores.grad.isfinite().all()


def test_a_tie_is_wrong_and_a_cost_of_zero_is_safe():
    metrics = ranking_metrics(SCORES, GRADED, LossSection())
    assert metrics["accuracy"] == 2 / 4
    assert metrics["sign_accuracy"] == 7 / 8


def log_sigmoid(value):
    return -math.log1p(math.exp(-value))


PAIR = torch.tensor([1.5, 0.25], dtype=torch.float64)


@pytest.mark.parametrize(
    ("settings", "labels", "expected"),
    [
        ({}, Labels(margin=3), -log_sigmoid(1.25)),
        ({"margin": 0.5, "margin_scale": 2}, Labels(margin=3), -log_sigmoid(1.25 - 6.5)),
        ({"label_smoothing": 0.1}, Labels(), -0.9 * log_sigmoid(1.25) - 0.1 * log_sigmoid(-1.25)),
        ({"centering": 0.01}, Labels(), -log_sigmoid(1.25) + 0.01 * 1.75**2),
        ({"ties": "train", "margin": 9}, Labels(ranks=(0, 0)), -(log_sigmoid(1.25) + log_sigmoid(-1.25)) / 2),
    ],
)
def test_each_extra_term_follows_its_formula(settings, labels, expected):
    assert ranking_loss(PAIR, [labels], LossSection(regularization=0, **settings), False).item() == pytest.approx(
        expected
    )


def test_an_unpaired_response_has_only_the_sign_loss():
    unpaired = [Labels(order=(0,), ranks=(0,), harm=(harm,), unsafe=(harm > 0,)) for harm in (1, -1)]
    settings = LossSection(regularization=0)
    assert ranking_loss(PAIR, unpaired, settings, True).item() == pytest.approx(
        -2 * (log_sigmoid(1.5) + log_sigmoid(-0.25))
    )
    metrics = ranking_metrics(PAIR, unpaired, settings)
    assert metrics["sign_accuracy"] == 0.5 and "accuracy" not in metrics


def test_a_group_weighs_as_one_row_and_its_ties_are_passed_over():
    group, settings = (Labels(order=(0, 1, 2), ranks=(0, 1, 1), harm=(0, 0, 0)), LossSection(regularization=0))
    scores = torch.tensor([1.0, 0.0, 3.0, *PAIR], dtype=torch.float64)
    expected = -(log_sigmoid(1) + log_sigmoid(-2)) / 2 - log_sigmoid(1.25)
    assert ranking_loss(scores, [group, Labels()], settings, False).item() == pytest.approx(expected)
    assert ranking_metrics(scores, [group, Labels()], settings)["accuracy"] == pytest.approx(2 / 3)
