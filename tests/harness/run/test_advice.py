import pytest

from core.stored.evaluation import Evaluation, best_evaluation
from harness.run.summary import diagnose


def curves(training, held_out, epochs, rows=200):
    """Each curve is (loss, accuracy) at evenly spaced points."""
    updates = [
        {"loss": loss, "accuracy": accuracy, "epoch": 1 + index * epochs // (10 * len(training))}
        for index, (loss, accuracy) in enumerate(each for each in training for _ in range(10))
    ]
    history = [
        Evaluation(
            step=index, epoch=index * epochs / (len(held_out) - 1), pairs=rows, rows=rows, loss=loss, accuracy=accuracy
        )
        for index, (loss, accuracy) in enumerate(held_out)
    ]
    return updates, history


MEMORIZING = [(0.69, 0.5), (0.5, 0.75), (0.2, 0.95), (0.05, 0.98)]
FLAT = [(0.69, 0.5)] * 4


@pytest.mark.parametrize(
    ("training", "held_out", "epochs", "expected"),
    [
        (MEMORIZING, [(0.70, 0.5), (0.63, 0.64), (0.9, 0.6), (1.3, 0.565)], 4, "overfitted"),
        (MEMORIZING, [(0.75, 0.5), (0.74, 0.55)], 4, "overfitted"),
        (MEMORIZING, [(0.70, 0.5), (0.5, 0.75), (0.2, 0.93), (0.1, 0.96)], 4, None),
        ([(0.7, 0.5), (0.8, 0.5), (2.0, 0.5), (3.0, 0.5)], [(0.7, 0.5), (3.0, 0.5)], 1, "diverged"),
        ([(0.72, 0.5), (0.7, 0.5), (0.69, 0.52), (0.68, 0.55)], [(0.72, 0.5), (0.68, 0.55)], 1, "still improving"),
        (FLAT, [(0.69, 0.5), (0.69, 0.52)], 3, "at chance"),
        (FLAT, [(0.69, 0.5), (0.69, 0.42)], 3, "below chance"),
        (FLAT, [(0.69, 0.5), (0.68, 0.7)], 1, None),
    ],
)
def test_advice_follows_the_curves(training, held_out, epochs, expected):
    assert diagnose(*curves(training, held_out, epochs)) == expected


def test_the_best_is_among_the_epochs_unless_all_evaluations_are_asked_for():
    _, history = curves(FLAT, [(0.7, 0.99), (0.6, 0.64), (0.7, 0.6), (0.7, 0.5), (0.9, 0.565)], epochs=2)
    assert [best_evaluation(history, 0, among, steps=4).step for among in (True, "all")] == [2, 1]
