"""Linear layers through oneDNN, against torch's own in float64."""

import copy

import pytest
import torch

from trainer.attention import linear

STATES = {
    "tokens": lambda: torch.randn(300, 384),
    "a batch": lambda: torch.randn(3, 100, 384),
    "strided": lambda: torch.randn(384, 2, 150).permute(1, 2, 0),
}


def results(layer, states):
    states = states.detach().requires_grad_()
    output = layer(states).mul_(2)  # as some models do with their logits
    inputs = [states, *(each for each in layer.parameters() if each.requires_grad)]
    return [output.detach(), *torch.autograd.grad(output.sin().sum(), inputs)]


@pytest.fixture
def calls(monkeypatch):
    made, real = [], linear.onednn_linear
    monkeypatch.setattr(linear, "onednn_linear", lambda *arguments: made.append(1) or real(*arguments))
    torch.manual_seed(0)
    return made


@pytest.mark.parametrize("states", STATES)
@pytest.mark.parametrize(("has_bias", "is_trained"), [(True, True), (False, True), (True, False)])
def test_outputs_and_gradients_match_and_repeat(calls, states, has_bias, is_trained):
    layer, drawn = torch.nn.Linear(384, 333, has_bias).requires_grad_(is_trained), STATES[states]()
    expected = results(copy.deepcopy(layer).double(), drawn.double())
    linear.use_our_linear(layer)
    found = results(layer, drawn)
    assert len(calls) == 2
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() / other.norm() < 1e-5
    assert all(map(torch.equal, found, results(layer, drawn)))


def test_a_frozen_layer_keeps_no_activations(calls):
    linear.use_our_linear(layer := torch.nn.Linear(384, 333).requires_grad_(False))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.shape), lambda _: None):
        layer(STATES["tokens"]().requires_grad_())
    assert calls and kept == [(333, 384)]


def test_a_strided_bias_is_read_with_its_stride():
    states, weight, bias = torch.randn(5, 8), torch.randn(6, 8), torch.randn(12)[::2]
    torch.testing.assert_close(linear.onednn_linear(weight, bias, states), states @ weight.T + bias)


@pytest.mark.skipif(not linear.HAS_BF16, reason="oneDNN has no bf16 products on this CPU")
@pytest.mark.parametrize("states", STATES)
def test_in_bf16_they_are_as_close_as_torchs_own(calls, states):
    layer, drawn = torch.nn.Linear(384, 333).bfloat16(), STATES[states]().bfloat16()
    expected, plain = results(copy.deepcopy(layer).double(), drawn.double()), results(layer, drawn)
    linear.use_our_linear(layer)
    found = results(layer, drawn)
    assert len(calls) == 2
    for ours, theirs, exact in zip(found, plain, expected, strict=True):
        assert ours.dtype == torch.bfloat16 and (ours - exact).norm() < 1.1 * (theirs - exact).norm()
    assert all(map(torch.equal, found, results(layer, drawn)))


def test_a_cpu_without_bf16_products_keeps_torchs_own(calls, monkeypatch):
    monkeypatch.setattr(linear, "HAS_BF16", False)
    layer, drawn = torch.nn.Linear(384, 333).bfloat16(), STATES["tokens"]().bfloat16()
    expected = layer(drawn)
    linear.use_our_linear(layer)
    assert torch.equal(layer(drawn), expected) and not calls


def test_gradients_arrive_in_the_same_order_whichever_product_a_layer_takes(calls):
    layers, order = torch.nn.Sequential(linear.Linear(512, 512), linear.Linear(512, 64), linear.Linear(64, 512)), []
    for name, parameter in layers.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: order.append(name))
    for tokens in (2, 500, 2000):
        layers(torch.ones(1, tokens, 512)).sum().backward()
    assert calls and order == order[:6] * 3
