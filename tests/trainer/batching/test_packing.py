import random

import torch
from hypothesis import given
from hypothesis import strategies as st

from core.rows.balancing import packed_length
from trainer.batching.packing import pack_rows
from trainer.batching.pixels import ImagePixels
from trainer.batching.sequences import WholeSequences

sequences = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=8), min_size=1, max_size=4)


@given(st.lists(sequences, min_size=1, max_size=5))
def test_every_sequence_can_be_read_back_from_its_pack(rows):
    pack = pack_rows(rows)
    tokens = list(zip(pack.token_ids.tolist(), pack.positions.tolist(), strict=True))
    ends, start = iter(pack.last_tokens.tolist()), 0
    for row, segments in zip(rows, pack.rows, strict=True):
        prefix, start = tokens[start : start + segments.prefix], start + segments.prefix
        assert min(segments.suffixes) == 1 or len({sequence[segments.prefix] for sequence in row}) > 1
        for sequence, length in zip(row, segments.suffixes, strict=True):
            assert prefix + tokens[start : start + length] == [(token, at) for at, token in enumerate(sequence)]
            start += length
            assert next(ends) == start - 1
    assert start == len(tokens) == sum(map(packed_length, rows))


@given(st.lists(sequences, min_size=1, max_size=5), st.integers(1, 4))
def test_each_predictor_is_the_token_before_its_target_in_its_own_sequence(rows, start):
    flat = [sequence for row in rows for sequence in row]
    pack = pack_rows(rows, targets=[[(start, len(each))] if len(each) > start else [] for each in flat])
    found = zip(pack.token_ids[pack.predictors], pack.positions[pack.predictors], pack.predicted, strict=True)
    expected = [(each[at - 1], at - 1, each[at]) for each in flat for at in range(start, len(each))]
    assert [tuple(map(int, each)) for each in found] == expected


def test_rows_that_borrow_unpack_to_their_own_tokens_and_images():
    pixels, borrowed_images = [ImagePixels(torch.tensor(index)) for index in range(2)], 0
    for seed in range(200):
        generator, rows, images = random.Random(seed), [], []
        for _ in range(generator.randint(1, 6)):
            images.append(generator.choices(pixels, k=generator.randint(0, 2)))
            prefix = [1] * generator.choice([0, 3, 9]) + [7, 7, 7, 7, 7, 2] * len(images[-1])
            prefix += generator.choices([3, 4], weights=[9, 1], k=generator.randint(0, 12))
            rows.append([[*prefix, *generator.choices([3, 4], k=2)] for _ in range(generator.randint(1, 3))])
        pack = pack_rows(rows, 7, images, across_rows=True)
        assert len(pack.image_slots) == 5 * sum(map(len, pack.images))
        borrowed_images += sum(map(len, images)) - sum(map(len, pack.images))
        found = {
            index: (
                [token for token, is_real in zip(tokens, mask, strict=True) if is_real],
                list(map(id, group.images)),
            )
            for group in WholeSequences(pack).groups()
            for index, tokens, mask in zip(
                group.indices,
                group.token_ids.tolist(),
                torch.ones_like(group.token_ids) if group.attention_mask is None else group.attention_mask,
                strict=True,
            )
        }
        expected = [(each, list(map(id, own))) for row, own in zip(rows, images, strict=True) for each in row]
        assert found == dict(enumerate(expected))
    assert borrowed_images > 10
