from dataclasses import dataclass, replace
from pathlib import Path

from clbench import Curriculum, Setting, Streams
from clbench_scenarios.custom.base import Split
from clbench_scenarios.custom.networks import NetworkChoice
from clbench_scenarios.datasets.cifar import cifar
from clbench_scenarios.datasets.labelled import Labelled, labelled
from clbench_scenarios.pretrained.backbone import Preprocessing
from clbench_scenarios.pretrained.hub import model_files

_PUBLISHED_BACKBONE = "vit_base_patch16_224.augreg_in21k"


@dataclass(frozen=True, kw_only=True)
class PretrainedCIFAR100(Split):
    """CIFAR-100 in ten tasks, on a frozen ViT-B/16, as in McDonnell et al. 2023."""

    setting: Setting = "class"
    n_tasks: int = 10
    class_order: int | tuple[int | str, ...] | None = 1993
    backbone: str | None = f"timm/{_PUBLISHED_BACKBONE}"
    preprocessing: Preprocessing = "resize"
    network: NetworkChoice = "linear"
    steps: int = 0
    epochs: int = 5

    card = Path(__file__).with_name("pretrained-cifar100.toml")

    def read(self, data_dir: Path) -> Labelled:
        if self.data is None:
            return labelled(cifar(data_dir, 100, self.score_on))
        return super().read(data_dir)

    def curriculum(self, streams: Streams, data_dir: Path) -> Curriculum:
        found = super().curriculum(streams, data_dir)
        departures = [] if self.data is None else ["other images stand in for CIFAR-100"]
        name = model_files(self.backbone, data_dir).name if self.backbone else "no backbone"
        if name != _PUBLISHED_BACKBONE:
            departures.append(f"{name} stands in for ViT-B/16")
        return replace(found, departures=departures)
