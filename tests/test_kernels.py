"""Each CPU kernel against the plain PyTorch that it stands in for."""

import signal
import sys
from unittest import mock

import numba
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import learner_of, train
from torch import nn

from clbench.core.networks.convnet import ConvBlock
from clbench.engine import plain
from clbench.engine.cpu import dropout as fast
from clbench.engine.cpu import pooled, sparse, sparse_kernels, team
from clbench.engine.cpu.process import thread_count, tuned_process
from clbench.engine.dropout import HashedDropout
from clbench.engine.layers import fast_layers

quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)


def derivatives(layer, inputs, order, cut):
    """A higher `cut` makes the gradient that enters the layer sparser."""
    output = layer(*inputs)
    wanted = [x for x in (*inputs, *layer.parameters()) if x.requires_grad]
    weights = torch.randn(output.shape, dtype=output.dtype, generator=torch.manual_seed(1))
    weights *= weights.abs() > cut
    found = torch.autograd.grad((output**2 * weights).sum(), wanted, create_graph=order > 1)
    if order > 1:
        found = torch.autograd.grad(sum((g**2).sum() for g in found), wanted)
    return output, *found


def assert_kernel_agrees(layer, inputs, order=1, cut=0, relayout=True, **tolerance):
    expected = derivatives(layer, inputs, order, cut)
    with fast_layers(layer, relayout=relayout):
        assert "forward" in vars(layer)
        torch.testing.assert_close(derivatives(layer, inputs, order, cut), expected, **tolerance)
    assert "forward" not in vars(layer)
    assert all(parameter.is_contiguous() for parameter in layer.parameters())


@settings(quick, max_examples=100)
@given(
    rows=st.integers(1, 300),
    sizes=st.tuples(st.integers(64, 300), st.integers(64, 300)),
    density=st.sampled_from([0, 0.1, 0.25, 1]),
    order=st.sampled_from([1, 1, 2]),
    cut=st.sampled_from([0, 1.2, 1.2]),
    relayout=st.booleans(),
    threads=st.integers(1, 3),
)
def test_sparse_linear(rows, sizes, density, order, cut, relayout, threads):
    torch.manual_seed(0)
    x = torch.randn(rows, sizes[0]).double() * (torch.rand(rows, sizes[0]) < density)
    with thread_count(threads):
        assert_kernel_agrees(nn.Linear(*sizes).double(), [x.requires_grad_()], order, cut, relayout)


@pytest.mark.parametrize("relayout", [False, True])
@pytest.mark.parametrize(("inputs", "outputs", "threads"), [(784, 100, 3), (112, 112, 1)])
def test_a_narrow_layer(inputs, outputs, threads, relayout):
    torch.manual_seed(0)
    x = torch.randn(70, inputs).double().relu().requires_grad_(inputs == outputs)
    with thread_count(threads):
        assert_kernel_agrees(nn.Linear(inputs, outputs).double(), [x], 1, 0.7, relayout)


def test_sparse_linear_on_tokens():
    torch.manual_seed(0)
    x = torch.randn(5, 7, 64).double().relu().transpose(0, 1).requires_grad_()
    assert_kernel_agrees(nn.Linear(64, 70).double(), [x])


@pytest.mark.parametrize("x", [torch.eye(4, 99), torch.eye(4, 64).double()])
def test_sparse_linear_rejects_what_pytorch_does(x):
    layer = nn.Linear(64, 64)
    with (
        fast_layers(layer),
        pytest.raises(RuntimeError, match="mat1"),
    ):
        layer(x)


def test_every_thread_flushes_denormals_as_the_caller_does():
    layer, x = nn.Linear(256, 256, bias=False), torch.eye(256) * 1e-30
    nn.init.constant_(layer.weight, 1e-10)
    with thread_count(2), fast_layers(layer):
        assert layer(x).view(torch.int32).all()
        with tuned_process():
            assert not layer(x).view(torch.int32).any()


@pytest.mark.parametrize("openmp", sorted({False, team._HAS_OPENMP}))
def test_each_element_has_one_thread(openmp, monkeypatch):
    monkeypatch.setattr(team, "_HAS_OPENMP", openmp)

    @numba.njit
    def sign(thread, threads, signatures):
        first, last = team.share(thread, threads, len(signatures))
        signatures[first:last] += thread + 1

    signatures = np.zeros(7)
    numba.njit(lambda *arguments: team.on_threads(sign, 3, arguments))(signatures)
    assert signatures.tolist() == ([1, 1, 2, 2, 3, 3, 3] if openmp else [1] * 7)


def test_the_number_of_threads_changes_only_rounding():
    def weights(threads):
        with thread_count(threads):
            learner = learner_of("si", settings={"hidden": 300, "batch_size": 128, "steps": 5})
            train(learner, 2)
        return learner.run.model.state_dict()

    torch.testing.assert_close(weights(3), weights(1))


@pytest.mark.parametrize("density", [0.1, 1])
def test_sparse_linear_in_single_precision(density):
    torch.manual_seed(0)
    x = torch.randn(33, 200) * (torch.rand(33, 200) < density)
    assert_kernel_agrees(nn.Linear(200, 90), [x.requires_grad_()], atol=1e-4, rtol=1e-4)


@settings(quick, max_examples=100)
@given(
    channels=st.tuples(st.sampled_from([1, 1, 3, 16, 21]), st.sampled_from([1, 13, 32])),
    size=st.tuples(st.integers(2, 9), st.integers(2, 9)),
    drive=st.sampled_from([None, None, "unit", "pixel"]),
    first=st.booleans(),
    order=st.sampled_from([1, 1, 2]),
    threads=st.integers(1, 3),
)
def test_convolutional_block(channels, size, drive, first, order, threads):
    torch.manual_seed(0)
    inputs = [torch.randn(3, channels[0], *size).double().requires_grad_(not first)]
    if drive:
        shape = (channels[1],) if drive == "unit" else (3, channels[1], *size)
        inputs.append(torch.randn(shape).double().requires_grad_())
    with mock.patch.object(pooled, "threads_for", return_value=threads):
        assert_kernel_agrees(ConvBlock(*channels).double(), inputs, order)


@pytest.mark.parametrize("x", [torch.ones(2, 5, 4, 4), torch.ones(2, 3, 4, 4).double()])
def test_a_convolutional_block_rejects_what_pytorch_does(x):
    block = ConvBlock(3, 16)
    with fast_layers(block), pytest.raises(RuntimeError):
        block(x)


@pytest.mark.parametrize("channels", [1, 16])
def test_a_convolutional_block_passes_nan_on(channels):
    block, x = ConvBlock(channels, 16), torch.ones(1, channels, 8, 8)
    x[0, 0, 2, 5] = torch.nan
    expected = block(x)
    with fast_layers(block):
        torch.testing.assert_close(block(x), expected, equal_nan=True)


def test_a_stop_that_arrives_during_a_kernel_stays_a_stop():
    block, x = ConvBlock(16, 16), torch.randn(64, 16, 32, 32)

    def work(rounds):
        with torch.no_grad(), fast_layers(block):
            for _ in rounds:
                block(x)

    work(range(1))
    before = signal.signal(signal.SIGALRM, lambda number, frame: sys.exit(143))
    try:
        for milliseconds in range(20, 40):
            signal.setitimer(signal.ITIMER_REAL, milliseconds / 1000)
            with pytest.raises(SystemExit, match="143"):
                work(range(1000))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def test_pooling_breaks_ties_as_pytorch_does():
    torch.manual_seed(0)
    block, x = ConvBlock(1, 16).double(), torch.ones(2, 1, 8, 8).double()
    assert_kernel_agrees(block, [x, torch.zeros(2, 16, 8, 8).double().requires_grad_()])


def hashed(drop):
    return HashedDropout(drop, {}, eager=True)


@quick
@given(
    runs=st.sampled_from([(), (1,), (3,)]),
    shape=st.tuples(st.integers(1, 200), st.integers(1, 300)),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    threads=st.integers(1, 3),
)
def test_dropout_equals_its_definition(runs, shape, flags, threads):
    torch.manual_seed(0)
    x, key = torch.randn(*runs, *shape), torch.randint(2**63 - 1, runs)
    units = torch.randint(5000, (*runs, shape[1])) if flags[0] else None
    arguments = x, key, 2, units, 0.3, *flags[1:]
    with thread_count(threads):
        torch.testing.assert_close(fast.drop(*arguments), plain.drop(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize("p", [0.2, 0.5])
@pytest.mark.parametrize("varied", ["step", "run", "layer"])
def test_dropout_masks_are_fair_and_independent(p, varied):
    layer, backend, masks = nn.Dropout(p), hashed(fast.drop), []
    with fast_layers(layer, backend):
        for number in range(20):
            if varied != "layer" or not number:
                backend.begin_step(torch.tensor(number << 32 if varied == "run" else number))
            masks.append(layer(torch.ones(256, 400)))
        masks = torch.stack(masks)
        assert torch.equal(layer.eval()(masks), masks)
    assert masks.unique().tolist() == [0, pytest.approx(1 / (1 - p))]
    assert masks.mean() == pytest.approx(1, abs=0.003)
    for axis in range(3):
        pair = torch.stack([masks.flatten(), masks.roll(1, axis).flatten()])
        assert abs(torch.corrcoef(pair)[0, 1]) < 0.003


def test_kernels_step_aside_for_torch_func():
    layer, x = nn.Linear(64, 64), torch.randn(3, 2, 64)
    expected = layer(x)
    with fast_layers(layer, hashed(fast.drop)):
        torch.testing.assert_close(torch.func.vmap(layer)(x), expected)


@quick
@given(
    shape=st.tuples(st.integers(1, 600), st.integers(1, 200), st.integers(1, 250)),
    by_columns=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    threads=st.integers(1, 3),
)
def test_a_sparse_product_in_single_precision_and_any_layout(shape, by_columns, threads):
    """Small whole numbers make every sum exact."""
    generator, (rows, depth, width) = torch.manual_seed(0), shape
    a = torch.randint(-9, 9, (rows, depth), generator=generator).float()
    a *= torch.rand(a.shape) < 0.3
    b = torch.randint(-9, 9, (depth, width)).float()
    product = torch.full((rows, width), torch.nan)
    a, b, product = (
        matrix.T.contiguous().T if turned else matrix
        for matrix, turned in zip((a, b, product), by_columns, strict=True)
    )
    marks, count = sparse_kernels.nonzeros(threads, *sparse._stored(a))
    sparse_kernels.multiply(threads, marks, *map(sparse._stored, (a, b, product)))
    assert count == a.count_nonzero()
    assert torch.equal(product, a @ b)
