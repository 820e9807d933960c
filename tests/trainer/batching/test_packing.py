from hypothesis import given
from hypothesis import strategies as st

from core.data.prefixes import packed_length
from trainer.batching.packing import pack_rows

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
