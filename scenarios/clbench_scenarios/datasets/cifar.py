"""CIFAR-10 and CIFAR-100 (Krizhevsky), through torchvision, which checks each file it reads."""

from pathlib import Path
from typing import Literal

from clbench import ClbenchError, MissingData, download
from clbench_scenarios.datasets.labelled import Split


def cifar(data_dir: Path, classes: Literal[10, 100], score_on: str) -> list[Split]:
    """Return the training split and, if it is scored on, the test split."""
    from torchvision import datasets  # Slow to import, and most scenarios don't need it.

    kind = datasets.CIFAR10 if classes == 10 else datasets.CIFAR100
    try:
        if not (data_dir / kind.base_folder).is_dir():
            if not (archive := data_dir / kind.filename).is_file():
                download([kind.url], kind.tgz_md5, archive)
            if not datasets.utils.check_integrity(archive, kind.tgz_md5):
                raise ClbenchError(f"{archive} is damaged. Delete it to download it.")
            datasets.utils.extract_archive(archive)
        found = [
            kind(data_dir, train) for train in ([True, False] if score_on == "test" else [True])
        ]
    except MissingData as problem:
        raise MissingData(
            f"CIFAR-{classes} is missing and can't be downloaded ({problem}). Put {kind.filename} "
            f"in {data_dir}, or give --data-dir."
        ) from None
    except (OSError, RuntimeError) as problem:
        folder = data_dir / kind.base_folder
        raise ClbenchError(
            f"Can't read {folder}; delete it to unpack it again. {problem}"
        ) from None
    return [(split.data, [split.classes[y] for y in split.targets]) for split in found]
