"""The GPU's kernels, fallbacks and counts: as far as a CPU can test them, and then on a device."""

import importlib
import itertools
import sys
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from simulated_gpu import simulated_gpu, waits
from support import CLOSE, Recorder, learner_of, train, train_together, weights
from torch.utils._python_dispatch import TorchDispatchMode

from clbench.core import classification
from clbench.engine import plain, stack
from clbench.engine.cuda.precision import tf32_products
from clbench.engine.hardware import Hardware, hardware_of
from clbench.engine.recording import Kernel

SMALL = {"steps": 12, "hidden": 30, "dropout": 0.3, "input_dropout": 0.2}


@pytest.fixture
def triton_kernels(monkeypatch, tmp_path):
    """Import the kernels afresh, compiled or interpreted."""

    def load(interpreted, module="kernels"):
        pytest.importorskip("triton")
        monkeypatch.setenv("TRITON_INTERPRET", str(int(interpreted)))
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
        if interpreted:  # PyTorch has imported Triton already, so its own helpers are compiled.
            import triton.language as tl
            from triton.runtime.interpreter import InterpretedFunction

            for name in "zeros", "sum", "max", "cdiv":
                monkeypatch.setattr(tl, name, InterpretedFunction(getattr(tl, name).fn))
        forget()
        return importlib.import_module(f"clbench.engine.cuda.{module}")

    def forget():
        for module in "kernels", "perceptron":
            sys.modules.pop(f"clbench.engine.cuda.{module}", None)

    yield load
    forget()


def update_arguments(present, runs, tensors, device="cpu"):
    """`present` says which of m, v, integral, the penalty, its implicit part and a mask exist."""
    torch.manual_seed(0)
    shapes = [(*runs, 3, 400 if number == 1 else 5) for number in range(tensors)]
    lists = [[torch.randn(shape).double().to(device) for shape in shapes] for _ in range(3)]
    size = sum(shape[-1] * 3 for shape in shapes)
    m, v, integral, penalty, implicit, mask = present
    flags = m, v, integral, penalty, penalty, implicit, mask
    flat = [torch.rand(*runs, size).double().to(device) if flag else None for flag in flags]
    return *lists, torch.rand(*runs, 7).double().to(device), *flat


def perceptron_arguments(runs, batch, widths, p, device="cpu"):
    torch.manual_seed(0)
    with torch.device(device):
        x, y = torch.randn(*runs, batch, widths[0]), torch.randint(widths[-1], (*runs, batch))
        weights = [torch.randn(*runs, n, k) / k**0.5 for k, n in itertools.pairwise(widths)]
        biases = [torch.randn(*runs, n) for n in widths[1:]]
        units = [torch.randint(5000, (*runs, widths[1])), *[None] * (len(widths) - 3)]
        return x, y, weights, biases, torch.randint(2**63 - 1, runs), 2, units, p


@pytest.mark.parametrize(
    "where", ["numba", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(
    ("present", "runs", "tensors"),
    [
        ((0, 0, 0, 0, 0, 0), (), 1),
        ((1, 1, 1, 1, 0, 0), (), 10),
        ((1, 0, 0, 1, 1, 1), (3,), 3),
        ((0, 1, 1, 0, 0, 0), (2,), 2),
    ],
)
def test_each_update_kernel_equals_its_definition(where, present, runs, tensors, triton_kernels):
    cpu, device = hardware_of("cpu"), "cuda" if where == "cuda" else "cpu"
    kernel = cpu.update if where == "numba" else triton_kernels(where != "cuda").update
    found, expected = (update_arguments(present, runs, tensors, device) for _ in range(2))
    kernel(*found)
    plain.update(*expected)
    torch.testing.assert_close(found, expected)
    assert not torch.equal(found[0][0], update_arguments(present, runs, tensors, device)[0][0])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("runs", "flags"), [((), (0, 0, 0)), ((), (1, 1, 1)), ((3,), (1, 0, 1))])
def test_tritons_dropout_equals_its_definition(device, runs, flags, triton_kernels):
    torch.manual_seed(0)
    x, key = (
        torch.randn(*runs, 37, 50).double().to(device),
        torch.randint(2**63 - 1, runs).to(device),
    )
    units = torch.randint(5000, (*runs, 50)).to(device) if flags[0] else None
    arguments = x, key, 3, units, 0.7, *map(bool, flags[1:])
    found = triton_kernels(device == "cpu").drop(*arguments)
    torch.testing.assert_close(found, plain.drop(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("runs", "batch", "widths", "p"),
    [
        ((), 37, (70, 51, 140, 10), 0.5),
        ((3,), 5, (9, 33, 2), 0.0),
        ((2,), 130, (16, 1, 7, 9, 20), 0.2),
    ],
)
def test_tritons_perceptron_equals_its_definition(device, runs, batch, widths, p, triton_kernels):
    arguments = perceptron_arguments(runs, batch, widths, p, device)
    found = triton_kernels(device == "cpu", "perceptron").perceptron(*arguments)
    torch.testing.assert_close(found, plain.perceptron(*arguments), rtol=1e-4, atol=1e-5)


def test_tritons_kernels_compile_for_sm_90(triton_kernels, monkeypatch):
    perceptron, assembly = triton_kernels(False, "perceptron"), []
    kernels = sys.modules["clbench.engine.cuda.kernels"]
    import triton
    from triton.backends.compiler import GPUTarget

    def kind(value):
        if isinstance(value, torch.Tensor):
            return "*fp32" if value.is_floating_point() else "*i64"
        return tuple(map(kind, value)) if isinstance(value, tuple) else "i32"

    def compile_instead(kernel, *args, grid, warmup, **named):
        given = dict(zip(kernel.arg_names, args, strict=False))
        given |= {name: named.pop(name) for name in kernel.arg_names if name in named}
        fixed = {name: value for name, value in given.items() if name.isupper() or value is None}
        types = {name: "constexpr" if name in fixed else kind(given[name]) for name in given}
        source = triton.compiler.ASTSource(kernel, types, fixed)
        assembly.append(triton.compile(source, GPUTarget("cuda", 90, 32), named).asm["ptx"])

    monkeypatch.setattr(triton.JITFunction, "run", compile_instead)
    kernels.update(*update_arguments((1, 1, 1, 1, 0, 0), (), 3))
    kernels.update(*update_arguments((0, 0, 0, 0, 1, 1), (), 3))
    kernels.drop(torch.ones(4, 4), torch.tensor(0), 1, torch.arange(4), 0.5, True, True)
    with tf32_products():
        perceptron.perceptron(*perceptron_arguments((), 8, (9, 9, 9, 3), 0.5))
    assert all(".target sm_90" in ptx for ptx in assembly)
    assert ["sqrt" in ptx for ptx in assembly[:2]] == [True, False]
    assert ["tf32" in ptx for ptx in assembly[2:]] == [False] + [True] * 5


@pytest.mark.parametrize(
    ("strategy", "settings", "fused"),
    [
        ("xdg+si", {"output_bias": False}, True),
        ("ewc", {"input_dropout": 0, "weight_decay": 0.1, "ewc.examples": 8}, True),
        ("finetune", {"dropout": 0}, True),
        ("finetune", {"heads": "per-task"}, False),
        ("xdg+context", {}, False),
        ("lwf", {}, False),
    ],
)
def test_the_perceptrons_kernel_stands_in_only_where_it_is_the_step(strategy, settings, fused):
    settings, calls = SMALL | {"optimizer": "sgd", "learning_rate": 0.1} | settings, []
    kernel = Kernel(lambda *args: calls.append(args[0].ndim) or plain.perceptron(*args))
    stack = [
        learner_of(strategy, settings=settings, seed=seed, stacked=True, dtype=torch.float32)
        for seed in (1, 0)
    ]
    stack[0].engine.hardware = stack[1].engine.hardware = replace(
        simulated_gpu(), perceptron=kernel
    )
    train_together(stack, 1)
    in_first_task = len(calls)
    assert train_together(stack, 1).plans[-1].stacking
    assert set(calls) == {2, 3} if fused else len(calls) == in_first_task
    reference = learner_of(strategy, settings=settings, engine="reference", dtype=torch.float32)
    train(reference, 2)
    torch.testing.assert_close(weights(stack[1]), weights(reference), rtol=1e-4, atol=1e-5)


def crashes(*arguments):
    raise RuntimeError("an illegal instruction\nand much more")


def ignores_the_penalty(*arguments):
    plain.update(*arguments[:7], None, None, *arguments[9:])


def repeats_its_masks(x, key, *rest):
    return plain.drop(x, key * 0, *rest)


def does_nothing(function, generators):
    result = function()
    return lambda: result


@pytest.mark.parametrize(
    ("fault", "lost", "reason"),
    [
        ({"update": crashes}, "triton", "an illegal instruction"),
        ({"update": ignores_the_penalty}, "triton", "its update differs"),
        ({"drop": repeats_its_masks}, "triton", "its drop differs"),
        ({"graph": crashes}, "capture", "an illegal instruction"),
        ({"graph": does_nothing}, "capture", "its first steps differ"),
    ],
)
def test_a_fast_path_that_fails_its_proof_gives_way(fault, lost, reason):
    settings = SMALL | {"si.c": 100}
    fast, reference = (learner_of("si", settings=settings, engine=e) for e in ("auto", "reference"))
    fast.engine.hardware = simulated_gpu(**fault)
    plans, _ = train(fast, 3).plans, train(reference, 3)
    torch.testing.assert_close(weights(fast), weights(reference), **CLOSE)
    first, last = (plan for plan, _ in itertools.groupby(plans))
    assert getattr(first, lost)
    assert last == replace(first, **{lost: fast.engine.setbacks[lost]})
    assert reason in getattr(last, lost).reason


def test_a_stack_that_fails_its_proof_leaves_each_run_its_graph(monkeypatch):
    monkeypatch.setattr(stack, "_without_gaps", lambda tensor: tensor.flip(0))
    learners = [learner_of("si", settings=SMALL, seed=seed, stacked=True) for seed in (1, 0)]
    learners[0].engine.hardware = learners[1].engine.hardware = simulated_gpu()
    plan = train_together(learners, 2).plans[-1]
    assert (plan.capture.used, plan.stacking.used) == (True, False)
    train(reference := learner_of("si", settings=SMALL, engine="reference"), 2)
    torch.testing.assert_close(weights(learners[1]), weights(reference), **CLOSE)


class Launches(TorchDispatchMode):
    """Counts what a GPU would launch and wait for. A fused kernel is one launch."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.counts, self.hidden, usual = Counter(), False, torch.Tensor.tolist
        monkeypatch.setattr(
            torch.Tensor, "tolist", lambda own: self.counts.update(["waits"]) or usual(own)
        )

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not self.hidden and not operation.is_view and "empty" not in str(operation):
            self.counts.update(launches=1, waits=waits(operation, args))
        return operation(*args, **(kwargs or {}))

    def fused(self, kernel):
        def launch(*arguments):
            self.counts["launches"] += 1
            self.hidden = True
            results = kernel.function(*arguments)
            self.hidden = False
            return results

        return Kernel(launch, kernel.writes)

    def hardware(self):
        cpu = hardware_of("cpu")
        return Hardware(self.fused(cpu.update), self.fused(cpu.dropout), 2**24, lambda run, _: run)


def test_a_step_of_xdg_and_si_is_at_most_24_launches(mnist_dir, monkeypatch):
    counted, totals = Launches(monkeypatch), {}
    learner = learner_of("xdg+si", "pmnist100", {"steps": 192, "hidden": 100})
    learner.engine.hardware = counted.hardware()

    class Totals(Recorder):
        def stepped(self, step):
            totals[step.index + 1] = counted.counts.copy()

    train(learner, 1)
    with counted:
        learner.learn(Totals(0))
    block = totals[128] - totals[64]
    assert 20 < block["launches"] / 64 <= 24
    assert not block["waits"]


def test_a_row_of_the_matrix_is_40_launches_a_task_and_one_wait(mnist_dir, monkeypatch):
    usual, counted = classification._scored_at_once, Launches(monkeypatch)
    monkeypatch.setattr(
        classification, "_scored_at_once", lambda own: usual(replace(own, rows=own.rows.to("meta")))
    )
    learner = learner_of("xdg+si", "pmnist100", {"steps": 1, "hidden": 100})
    learner.engine.hardware, learner.run.layers = counted.hardware(), nullcontext
    train(learner, 3)
    learner.scorer.score(learner.run.tasks[0])
    counted.counts.clear()
    with counted:
        learner.scorer.scores(learner.run.tasks[:3])
    assert 10 < counted.counts["launches"] / 3 <= 40
    assert counted.counts["waits"] == 1


@pytest.mark.gpu
def test_a_gpu_run_resumes_exactly(run):
    run("xdg+si", device="cuda", tasks=2)
    assert run("xdg+si", device="cuda").matrix.equals(
        run("xdg+si", device="cuda", out="whole").matrix
    )


@pytest.mark.gpu
@pytest.mark.parametrize("scenario", ["pdigits20", "cognitive20"])
def test_no_fast_path_gives_way_in_single_precision(run, scenario):
    result = run("xdg+si", scenario, {"steps": 40}, device="cuda", tasks=2)
    choices = result.record["engine"][-1]["choices"]
    assert all(choices[name]["used"] for name in ("fused_update", "triton", "tf32", "capture"))
