import inspect
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from clbench import (
    Classification,
    ClbenchError,
    Curriculum,
    Examples,
    MissingData,
    Setting,
    Streams,
    fingerprint,
    option,
    require_extra,
)
from clbench_scenarios.custom.networks import ChosenNetwork
from clbench_scenarios.datasets.images import Sizing, stack_images
from clbench_scenarios.datasets.items import drain
from clbench_scenarios.datasets.labelled import VALIDATION_SHARE, as_inputs


@dataclass(frozen=True, kw_only=True)
class AvalancheBenchmark(ChosenNetwork):
    """Any Avalanche classification benchmark, with each experience as a task."""

    setting: Setting = "class"
    steps: int = 500
    benchmark: Any = option(
        None, "A name in avalanche.benchmarks.classic; from Python, a benchmark.", identity=False
    )
    arguments: dict[str, Any] | None = option(None, 'For a name, such as {"n_experiences": 5}.')

    def curriculum(self, streams: Streams, data_dir: Path) -> Curriculum:
        benchmark = self._benchmark(streams, data_dir)
        train = [self._examples(experience) for experience in benchmark.train_stream]
        if self.score_on == "validation":
            pairs = [examples.hold_out(VALIDATION_SHARE) for examples in train]
        else:
            tests = [self._examples(experience) for experience in benchmark.test_stream]
            pairs = list(zip(train, _test_sets(tests, train), strict=True))
        digest = fingerprint(*(t for pair in pairs for e in pair for t in (e.x, e.labels, e.rows)))
        if isinstance(self.benchmark, str):  # The seed deals its classes, but its data is the same.
            digest = f"{self.benchmark} of avalanche-lib {version('avalanche-lib')}"
        labels = {frozenset(examples.labels.tolist()) for examples in train}
        if self.setting == "class" and len(labels) == 1 < len(train):
            raise ClbenchError(
                "Every experience of this benchmark has the same labels, so it isn't "
                "class-incremental. Give --set setting=domain or setting=task."
            )
        held = [torch.cat([examples.labels for examples in pair]).unique() for pair in pairs]
        everywhere = torch.cat(held).unique()
        # Experiences that share a class are domains, and a label means the same in each.
        if self.setting == "domain" and len(everywhere) < sum(map(len, held)):
            held = [everywhere] * len(held)
        tasks, outputs = [], 0
        for number, (pair, classes) in enumerate(
            zip(pairs, map(Tensor.tolist, held), strict=True), start=1
        ):
            head = None
            if self.setting != "class":
                pair = pair[0].of_classes(classes), pair[1].of_classes(classes)
                head = range(outputs, outputs := outputs + len(classes))
            own = [examples.to(streams.device) for examples in pair]
            head = head if self.setting == "task" else None
            prepare = Tensor.float if own[0].x.dtype == torch.uint8 else Tensor.detach
            tasks.append(Classification(f"task_{number}", own[0], own[1], prepare, head))
            labels_used = classes if self.setting == "class" else range(len(classes))
            tasks[-1].classes = dict(zip(labels_used, map(str, classes), strict=True))
        return Curriculum(tasks, digest)

    def _examples(self, experience: Any) -> Examples:
        x, y = drain(experience.dataset.eval())
        if isinstance(x, list):
            x = torch.from_numpy(stack_images([x], Sizing())[0])
        return Examples.of(
            x if self.has_own_network else as_inputs(x, "first"), torch.from_numpy(y)
        )

    def _benchmark(self, streams: Streams, data_dir: Path) -> Any:
        require_extra("avalanche", "avalanche")
        if hasattr(self.benchmark, "train_stream"):
            return self.benchmark
        from avalanche.benchmarks import classic

        if not inspect.isfunction(make := getattr(classic, str(self.benchmark), None)):
            raise ClbenchError("Give --set benchmark=NAME, such as SplitMNIST or SplitCIFAR10.")
        signature = inspect.signature(make)
        offered = {"seed": streams.seed, "dataset_root": data_dir}
        given = {k: v for k, v in offered.items() if k in signature.parameters} | (
            self.arguments or {}
        )
        try:
            signature.bind(**given)
        except TypeError as problem:
            raise ClbenchError(
                f"{self.benchmark}: {problem}. See the setting `arguments`."
            ) from None
        try:
            return make(**given)
        except (OSError, RuntimeError) as problem:
            raise MissingData(f"Avalanche can't load {self.benchmark}: {problem}") from None


def _test_sets(tests: list[Examples], train: list[Examples]) -> list[Examples]:
    if len(tests) == len(train):
        return tests
    if len(tests) != 1:
        raise ClbenchError(f"The benchmark has {len(train)} training but {len(tests)} test sets.")
    # With one test set for all, each task is scored on its own classes.
    return [tests[0].subset(torch.isin(tests[0].labels, own.labels)) for own in train]
