"""Each CPU kernel against the plain PyTorch that it stands in for."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from clbench.engine.layers import fast_layers
from clbench.networks.convnet import ConvBlock

quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)


def derivatives(layer, inputs, order):
    output = layer(*inputs)
    wanted = [x for x in (*inputs, *layer.parameters()) if x.requires_grad]
    weights = torch.randn(output.shape, dtype=output.dtype, generator=torch.manual_seed(1))
    found = torch.autograd.grad((output**2 * weights).sum(), wanted, create_graph=order > 1)
    if order > 1:
        found = torch.autograd.grad(sum((g**2).sum() for g in found), wanted)
    return output, *found


def assert_kernel_agrees(layer, inputs, order=1, **tolerance):
    expected = derivatives(layer, inputs, order)
    with fast_layers(layer, dropout=False, products=True):
        assert "forward" in vars(layer)
        torch.testing.assert_close(derivatives(layer, inputs, order), expected, **tolerance)
    assert "forward" not in vars(layer)
    assert all(parameter.is_contiguous() for parameter in layer.parameters())


@quick
@given(
    rows=st.integers(1, 40),
    sizes=st.tuples(st.integers(64, 300), st.integers(64, 300)),
    density=st.sampled_from([0, 0.1, 0.25, 1]),
    order=st.sampled_from([1, 2]),
)
def test_sparse_linear(rows, sizes, density, order):
    torch.manual_seed(0)
    x = torch.randn(rows, sizes[0]).double() * (torch.rand(rows, sizes[0]) < density)
    assert_kernel_agrees(nn.Linear(*sizes).double(), [x.requires_grad_()], order)


@pytest.mark.parametrize("density", [0.1, 1])
def test_sparse_linear_in_single_precision(density):
    torch.manual_seed(0)
    x = torch.randn(33, 200) * (torch.rand(33, 200) < density)
    assert_kernel_agrees(nn.Linear(200, 90), [x.requires_grad_()], atol=1e-4, rtol=1e-4)


@quick
@given(
    channels=st.tuples(st.sampled_from([1, 1, 3, 16, 21]), st.sampled_from([1, 13, 32])),
    size=st.tuples(st.integers(2, 9), st.integers(2, 9)),
    drive=st.sampled_from([None, None, "unit", "pixel"]),
    first=st.booleans(),
    order=st.sampled_from([1, 1, 2]),
)
def test_convolutional_block(channels, size, drive, first, order):
    torch.manual_seed(0)
    inputs = [torch.randn(3, channels[0], *size).double().requires_grad_(not first)]
    if drive:
        shape = (channels[1],) if drive == "unit" else (3, channels[1], *size)
        inputs.append(torch.randn(shape).double().requires_grad_())
    assert_kernel_agrees(ConvBlock(*channels).double(), inputs, order)


def test_pooling_breaks_ties_as_pytorch_does():
    torch.manual_seed(0)
    block, x = ConvBlock(1, 16).double(), torch.ones(2, 1, 8, 8).double()
    assert_kernel_agrees(block, [x, torch.zeros(2, 16, 8, 8).double().requires_grad_()])


@pytest.mark.parametrize("p", [0.2, 0.5])
def test_cheap_dropout_masks_are_fair_and_independent(p):
    torch.manual_seed(0)
    layer = nn.Dropout(p)
    with fast_layers(layer, dropout=True, products=False):
        masks = torch.stack([layer(torch.ones(256, 400)) for _ in range(20)])
        assert torch.equal(layer.eval()(masks), masks)
    assert masks.unique().tolist() == [0, pytest.approx(1 / (1 - p))]
    assert masks.mean() == pytest.approx(1, abs=0.003)
    for axis in range(3):
        pair = torch.stack([masks.flatten(), masks.roll(1, axis).flatten()])
        assert abs(torch.corrcoef(pair)[0, 1]) < 0.003


def test_kernels_step_aside_for_torch_func():
    layer, x = nn.Linear(64, 64), torch.randn(3, 2, 64)
    expected = layer(x)
    with fast_layers(layer, dropout=True, products=True):
        torch.testing.assert_close(torch.func.vmap(layer)(x), expected)
