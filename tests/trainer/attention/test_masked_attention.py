"""Windows, soft caps and two-way blocks against the formula, with many chunks of queries."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainer.attention import masked as module
from trainer.attention.masked import AttentionRule, masked_attention


def by_formula(query, key, value, rule):
    offset, (key, value) = len(key) - len(query), (each.repeat_interleave(2, dim=1) for each in (key, value))
    outputs = []
    for at, own in enumerate(query, start=offset):
        block_end = next((end for start, end in rule.blocks if start <= at < end), at + 1)
        seen = [each for each in range(block_end) if not rule.window or at - each < rule.window]
        logits = torch.einsum("hd,khd->hk", own, key[seen]) * rule.scale
        logits = rule.softcap * torch.tanh(logits / rule.softcap) if rule.softcap else logits
        outputs.append(torch.einsum("hk,khd->hd", logits.softmax(-1), value[seen]))
    return torch.stack(outputs)


@given(
    queries=st.integers(1, 24),
    window=st.none() | st.integers(1, 30),
    softcap=st.sampled_from([None, 0.5]),
    edges=st.lists(st.integers(0, 24), max_size=5, unique=True).map(sorted),
    chunk=st.integers(1, 9),
)
def test_outputs_and_gradients_follow_the_formula(queries, window, softcap, edges, chunk):
    rule = AttentionRule(0.4, window, softcap, list(zip(edges[::2], edges[1::2], strict=False)))
    inputs = [torch.randn(size, requires_grad=True) for size in ((queries, 4, 8), (24, 2, 8), (24, 2, 8))]
    usual, module.CHUNK_QUERIES = module.CHUNK_QUERIES, chunk
    try:
        found, expected = masked_attention(*inputs, rule, dropout=0.0), by_formula(*inputs, rule)
    finally:
        module.CHUNK_QUERIES = usual
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    gradients = (torch.autograd.grad(each.square().sum(), inputs) for each in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "rule", [AttentionRule(1, window=64), AttentionRule(1, softcap=9), AttentionRule(1, blocks=[(5, 2040)])]
)
def test_no_mask_is_kept_for_the_backward_pass(rule):
    inputs, kept = [torch.randn(2048, 1, 4, requires_grad=True) for _ in range(3)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.numel()) or each, lambda each: each):
        masked_attention(*inputs, rule, dropout=0.0)
    assert sum(kept) < 20 * inputs[0].numel()
