"""Find a timm model's files: in a local folder, or on the Hugging Face hub."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from clbench import ClbenchError, MissingData, is_dry_run, require_extra

_CONFIG = "config.json"
# timm takes the first of these that a folder has, and reads the second as tensors only.
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_A_DAY = 86_400


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    name: str
    """timm's name for it, such as resnet18.a1_in1k."""
    digest: str


def model_files(name: str, data_dir: Path) -> ModelFiles:
    """Look in the folder `name`, then in the data folder, in the hub's cache, and on the hub."""
    require_extra("pretrained", "timm")
    folder = Path(name).expanduser()
    if not folder.is_dir():
        repository = _repository(name)
        folder = data_dir / "backbones" / repository
        folder = folder if folder.is_dir() else _fetch(repository, folder)
    weights = [folder / file for file in _WEIGHTS if (folder / file).is_file()]
    if not weights or not (folder / _CONFIG).is_file():
        raise MissingData(f"{folder} must hold a timm model's {_CONFIG} and {_WEIGHTS[0]}.")
    text = (folder / _CONFIG).read_bytes()
    try:
        config = json.loads(text)
        parts = config["architecture"], config.get("pretrained_cfg", {}).get("tag")
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ClbenchError(
            f"{name} isn't a timm model: its {_CONFIG} names no architecture. "
            "Choose one from https://huggingface.co/timm."
        ) from None
    with weights[0].open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.sha256(text)).hexdigest()
    return ModelFiles(folder, ".".join(filter(None, parts)), digest[:16])


def _repository(name: str) -> str:
    """Return owner/model. A name without an owner is timm's, with or without its tag."""
    if (
        name.startswith((".", "~"))
        or Path(name).is_absolute()
        or ".." in name
        or name.count("/") > 1
    ):
        raise MissingData(f"There is no folder {name}.")
    if "/" in name:
        return name
    if "." in name:
        return f"timm/{name}"
    import timm

    config = timm.get_pretrained_cfg(name)
    if not (config and config.hf_hub_id):
        raise ClbenchError(
            f"Unknown backbone {name!r}. Give a folder, or a model from "
            "https://huggingface.co/timm, such as timm/resnet18.a1_in1k."
        )
    return config.hf_hub_id


def _fetch(repository: str, by_hand: Path) -> Path:
    """A copy in the hub's cache is never updated, so that results stay comparable."""
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    # Sites set a huge timeout to mean none, and one of over 24 days overflows the client's poll.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _A_DAY)

    def fetch(file: str) -> Path:
        cached = try_to_load_from_cache(repository, file)
        if isinstance(cached, str):
            return Path(cached)
        return Path(hf_hub_download(repository, file, local_files_only=is_dry_run()))

    try:
        fetch(_CONFIG)
        return fetch(_WEIGHTS[0]).parent
    except Exception as error:  # The hub's client passes on those of its HTTP library.
        denials = errors.HfHubHTTPError, errors.HFValidationError
        denied = isinstance(error, denials) or isinstance(error.__cause__, denials)
        cause = "the hub doesn't offer it" if denied else "the hub can't be reached"
        cause = "a dry run downloads nothing" if is_dry_run() else cause
        raise MissingData(
            f"Can't get the backbone {repository}: {cause}. Check the name, or fetch {_CONFIG} and "
            f"{_WEIGHTS[0]} from https://huggingface.co/{repository} and put them in {by_hand}."
        ) from None
