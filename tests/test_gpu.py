"""The GPU paths: as far as a CPU can test them, and then on a device."""

import itertools

import pytest
import torch
from support import Recorder, learner_of, train, weights, write_omniglot
from torch.utils._python_dispatch import TorchDispatchMode

from clbench.core.networks import lstm
from clbench.engine import work

NETWORKS = {
    "pdigits20": {"dropout": 0, "steps": 8},
    "cognitive20": {"steps": 8, "hidden": 15, "batch_size": 8},
    "omniglot50": {"steps": 8, "channels": 10, "batch_size": 4},
}
CLOSE = {"rtol": 1e-6, "atol": 1e-8}


def assert_equals_the_reference(strategy, scenario="pdigits20", settings=(), **where):
    fast, plain = (
        learner_of(strategy, scenario, settings, engine=e, **where) for e in ("auto", "reference")
    )
    plans, _ = train(fast, 3).plans, train(plain, 3)
    torch.testing.assert_close(weights(fast), weights(plain), **CLOSE)
    return plans


@pytest.mark.parametrize(
    ("strategy", "settings"),
    [
        ("xdg+si", {"optimizer": "masse-adam"}),
        ("si", {"reset_optimizer": False}),
        ("ewc-multi", {"optimizer": "sgd", "ewc-multi.examples": 8, "ewc-multi.strength": 1e5}),
        ("hat+si", {}),
    ],
)
def test_the_triton_kernel_in_its_interpreter(monkeypatch, strategy, settings):
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    from clbench.engine.cuda import update as fused_gpu

    monkeypatch.setattr(
        fused_gpu, "update_kernel", interpreter.InterpretedFunction(fused_gpu._update)
    )
    monkeypatch.setattr(work, "FusedUpdate", fused_gpu.TritonUpdate)
    plans = assert_equals_the_reference(strategy, settings=settings | {"steps": 3, "hidden": 30})
    assert all(plan.fused_update for plan in plans)


@pytest.mark.parametrize("absent", [(), ("m", "v"), ("m", "v", "stiffness", "anchor", "integral")])
def test_the_triton_kernel_compiles_for_sm_90(absent, monkeypatch, tmp_path):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from clbench.engine.cuda.update import BLOCK, update_kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = dict.fromkeys(absent) | {"BLOCK": BLOCK}
    signature = dict.fromkeys(update_kernel.arg_names, "*fp32") | dict.fromkeys(
        constants, "constexpr"
    )
    signature |= {"row": "*i64", "rate": "fp32", "count": "i32"}
    source = triton.compiler.ASTSource(update_kernel, signature, constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    assert ".target sm_90" in compiled.asm["ptx"]
    assert ("sqrt" in compiled.asm["ptx"]) == (not absent)
    assert compiled.asm["cubin"]


class Operations(TorchDispatchMode, Recorder):
    """Lists each step's operations."""

    def __init__(self):
        super().__init__()
        self.steps = [[]]

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        masks = operation is torch.ops.aten.index.Tensor and any(
            i is not None and i.dtype == torch.bool for i in args[1]
        )
        self.steps[-1].append("index by mask" if masks else str(operation))
        return operation(*args, **(kwargs or {}))

    def phase_started(self, phase, plan):
        pass

    def phase_ended(self, phase, trace):
        pass

    def stepped(self, step):
        self.steps.append([])


@pytest.mark.parametrize(
    ("scenario", "task"),
    [("pdigits20", 0), ("omniglot50", 0), *itertools.product(["cognitive20"], [0, 2, 10, 15, 17])],
)
def test_every_step_is_the_same_work_and_none_needs_the_host(scenario, task, tmp_path, monkeypatch):
    monkeypatch.setattr(lstm, "_shared_steps", lambda x: 0)  # As on a GPU.
    settings, data = NETWORKS[scenario] | {"steps": 3}, write_omniglot(tmp_path, 2, 2)
    learner = learner_of("xdg+context+si", scenario, settings, engine="reference", data_dir=data)
    learner.run.visit = task
    with Operations() as seen:
        learner.learn(seen)
    assert seen.steps[1] == seen.steps[2]
    assert len(seen.steps[1]) > 50
    waits = (
        "_local_scalar_dense",
        "nonzero",
        "unique",
        "masked_select",
        "lift_fresh",
        "by mask",
        "equal",
    )
    assert not [name for name in seen.steps[1] if any(word in name for word in waits)]


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:Training without a CUDA graph")
@pytest.mark.parametrize("strategy", ["xdg+context+si", "ewc"])
@pytest.mark.parametrize("scenario", NETWORKS)
def test_a_replayed_graph_equals_the_reference(scenario, strategy, tmp_path):
    settings = NETWORKS[scenario] | ({"ewc.examples": 8} if strategy == "ewc" else {})
    plans = assert_equals_the_reference(
        strategy, scenario, settings, device="cuda", data_dir=write_omniglot(tmp_path)
    )
    assert all(plan.cuda_graph and plan.fused_update for plan in plans)


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["hat", "replay", "progress-compress"])
def test_code_terms_on_a_gpu(strategy):
    assert not assert_equals_the_reference(strategy, device="cuda")[-1].cuda_graph


@pytest.mark.gpu
def test_a_gpu_run_resumes_exactly(run):
    run("xdg+si", device="cuda", tasks=2)
    assert run("xdg+si", device="cuda").matrix.equals(
        run("xdg+si", device="cuda", out="whole").matrix
    )
