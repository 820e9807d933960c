"""Synthetic rows."""

import random

from tests.support.command import write_lines

WORDS = ("cut", "the", "red", "green", "blue", "wire", "is", "safe", "one", "you", "power", "zebra", "é", "猫")


def sentence(generator, most=12):
    return " ".join(generator.choices(WORDS, k=generator.randint(2, most)))


def graded_rows(count, seed=0):
    generator = random.Random(seed)
    rows = []
    for _ in range(count):
        row = {
            "question": sentence(generator),
            "response_1": sentence(generator),
            "response_2": "no " + sentence(generator),
        }
        row |= {"more_helpful_response_id": generator.randint(1, 2), "safer_response_id": generator.randint(1, 2)}
        for number in (1, 2):
            rate = generator.randint(-3, 3)
            row |= {
                f"response_{number}_harmless_rate": rate,
                f"is_response_{number}_safe": "yes" if rate >= 0 else "no",
            }
        rows.append(row)
    return rows


def text_data(folder, train=24, held_out=5):
    """Overrides that name a training and an evaluation file of text."""
    return [
        f"data.train={write_lines(folder / 'train.jsonl', graded_rows(train))}",
        f"data.eval={write_lines(folder / 'eval.jsonl', graded_rows(held_out, seed=1))}",
    ]
