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
from clbench.engine.hardware import Hardware, hardware_of
from clbench.engine.recorder import Kernel

SMALL = {"steps": 12, "hidden": 30, "dropout": 0.3, "input_dropout": 0.2}


@pytest.fixture
def triton_kernels(monkeypatch, tmp_path):
    """Import the kernels afresh, compiled or interpreted."""

    def load(interpreted):
        pytest.importorskip("triton")
        monkeypatch.setenv("TRITON_INTERPRET", str(int(interpreted)))
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
        monkeypatch.delitem(sys.modules, "clbench.engine.cuda.kernels", raising=False)
        return importlib.import_module("clbench.engine.cuda.kernels")

    yield load
    sys.modules.pop("clbench.engine.cuda.kernels", None)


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


def test_tritons_kernels_compile_for_sm_90(triton_kernels):
    kernels = triton_kernels(False)
    import triton
    from triton.backends.compiler import GPUTarget

    def compiled(kernel, types, constants):
        signature = dict.fromkeys(kernel.arg_names, "*fp32") | types
        signature |= dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(kernel, signature, constants)
        return triton.compile(source, GPUTarget("cuda", 90, 32), kernels._OPTIONS).asm

    types = dict.fromkeys(["parameters", "gradients", "task_gradients"], ("*fp32",) * 3)
    types |= {
        "sizes": ("i32",) * 3,
        "offsets": ("i32",) * 3,
        "blocks": ("i32",) * 4,
        "total": "i32",
    }
    for absent in (("implicit", "mask"), ("m", "v", "stiffness", "anchor", "integral")):
        asm = compiled(kernels.update_kernel, types, dict.fromkeys(absent) | {"BLOCK": 1024})
        assert ".target sm_90" in asm["ptx"]
        assert ("sqrt" in asm["ptx"]) == ("v" not in absent)
    types = {"keys": "*i64", "units": "*i64", "size": "i32", "width": "i32", "layer": "i64"}
    constants = {"THRESHOLD": 2**31, "SCALE": 2.0, "RECTIFY": True}
    assert compiled(kernels.drop_kernel, types, constants | {"BLOCK": 1024})["cubin"]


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
    assert all(choices[name]["used"] for name in ("fused_update", "triton", "capture"))
