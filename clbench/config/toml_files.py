"""Read a TOML file into a model. A mistake is reported with its key."""

import tomllib
from pathlib import Path

from pydantic import BaseModel, ValidationError

from clbench.errors import ClbenchError, unknown


def read_toml[Parsed: BaseModel](path: Path, model: type[Parsed]) -> Parsed:
    try:
        return model.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise ClbenchError(f"Can't read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise ClbenchError(f"{path} isn't UTF-8, as TOML must be. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ClbenchError(f"{path} isn't valid TOML: {error}.") from None
    except ValidationError as error:
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        # Pydantic also lists the members of a union, by names with brackets or hyphens.
        parts = [p for p in first["loc"] if isinstance(p, int) or p.isidentifier()]
        key = "".join(f"[{p + 1}]" if isinstance(p, int) else f".{p}" for p in parts).lstrip(".")
        if first["type"] != "extra_forbidden":
            raise ClbenchError(f"{path}: {key}: {first['msg']}.") from None
        schema = model.model_json_schema()
        tables = [schema, *schema.get("$defs", {}).values()]
        known = {name for table in tables for name in table.get("properties", ())}
        name, within = str(first["loc"][-1]), key.rpartition(".")[0]
        raise ClbenchError(
            f"{path}: {within and within + ': '}{unknown('key', name, known - {name})}"
        ) from None
