"""A plugin's settings are its dataclass fields: this declares, validates and lists them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, get_type_hints

import pydantic
from pydantic_core import to_jsonable_python
from typing_extensions import Format, get_annotations

from clbench.errors import ClbenchError
from clbench.limits import LARGEST_COUNT

_NO_NEUTRAL: Any = object()
_VALIDATION = pydantic.ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True)


@dataclasses.dataclass(frozen=True)
class Option:
    """What `option` was told about a field. A plain field gets these defaults."""

    help: str = ""
    bounds: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    grid: tuple[Any, ...] = ()
    protocol: bool = True
    identity: bool = True
    neutral: Any = _NO_NEUTRAL


def option(
    default: Any,
    help: str,
    *,
    grid: Sequence[Any] = (),
    protocol: bool = True,
    identity: bool = True,
    neutral: Any = _NO_NEUTRAL,
    **bounds: float,
) -> Any:
    """Declare a setting, with a line of help and bounds (`ge`, `gt`, `le`, `lt`).

    `grid` lists values worth trying. It marks a strength, which is tuned and so not protocol.
    `protocol=False` marks any other setting that leaves a published comparison valid.
    `identity=False` marks one that can't change a result, such as the folder that data is in.
    `neutral` is how runs behaved before the setting existed. At that value it is left out of a
    run's identity, and a stored run that lacks the setting had that value.
    """
    protocol = protocol and identity and not grid
    details = Option(help, bounds, tuple(grid), protocol, identity, neutral)
    return dataclasses.field(default=default, metadata={"clbench": details})


def state[T](factory: Callable[[], T]) -> T:
    """Declare a strategy's memory, such as `state(dict)`. It is checkpointed, and no setting."""
    return dataclasses.field(default_factory=factory, init=False, repr=False, compare=False)


def options(plugin: Any) -> dict[str, Option]:
    """Return the settings of a plugin class or instance, with what their bases declared."""
    kind: type = plugin if isinstance(plugin, type) else type(plugin)
    return dict(_options(kind))


@functools.cache
def _options(plugin: type) -> dict[str, Option]:
    declared: dict[str, Option] = {}
    for base in reversed(plugin.__mro__):
        for name, field in vars(base).get("__dataclass_fields__", {}).items():
            if own := field.metadata.get("clbench"):
                if own.neutral is _NO_NEUTRAL and name in declared:
                    own = dataclasses.replace(own, neutral=declared[name].neutral)
                declared[name] = own
    names = [field.name for field in dataclasses.fields(plugin) if field.init]
    return {name: declared.get(name, Option()) for name in names}


def defaults(plugin: type) -> dict[str, Any]:
    """Return the default of each setting that has one."""
    found = {}
    for field in dataclasses.fields(plugin):
        if field.init and field.default is not dataclasses.MISSING:
            found[field.name] = field.default
        elif field.init and field.default_factory is not dataclasses.MISSING:
            found[field.name] = field.default_factory()
    return found


def neutrals(plugin: Any) -> dict[str, Any]:
    """Return the neutral value of each setting that has one, as `run.json` would hold it."""
    kind = plugin if isinstance(plugin, type) else type(plugin)
    return {
        name: to_jsonable_python(validate(kind, name, declared.neutral, name))
        for name, declared in options(kind).items()
        if declared.neutral is not _NO_NEUTRAL
    }


def in_use(plugin: Any) -> tuple[str, ...]:
    """Return the settings of a plugin instance that have left their neutral values."""
    return tuple(
        name
        for name, declared in options(plugin).items()
        if declared.neutral is not _NO_NEUTRAL
        and declared.identity
        and getattr(plugin, name) != validate(type(plugin), name, declared.neutral, name)
    )


def values(plugin: Any) -> dict[str, Any]:
    """Return the value of each setting of a plugin instance."""
    return {name: getattr(plugin, name) for name in options(plugin)}


def annotations_of(kind: type) -> dict[str, Any]:
    """Return a class's own annotations, which may name what only a type checker imports."""
    return get_annotations(kind, format=Format.FORWARDREF)


@functools.cache
def _type_of(plugin: type, name: str) -> tuple[Any, pydantic.TypeAdapter[Any]]:
    # Only this field's annotation is resolved, as the others needn't be resolvable.
    owner = next(base for base in plugin.__mro__ if name in annotations_of(base))
    alone = {
        "__module__": owner.__module__,
        "__annotations__": {name: annotations_of(owner)[name]},
    }
    hint: Any = get_type_hints(type(owner.__name__, (), alone), include_extras=True)[name]
    bounds = dict(options(plugin)[name].bounds)
    if hint in (int, int | None) and bounds and not bounds.keys() & {"le", "lt"}:
        bounds["le"] = LARGEST_COUNT
    bounded = Annotated[hint, pydantic.Field(**bounds)]
    return hint, pydantic.TypeAdapter(bounded, config=_VALIDATION)


def validate(plugin: type, name: str, value: Any, label: str) -> Any:
    """Convert a value, which may be text from the command line, to the setting's type."""
    hint, adapter = _type_of(plugin, name)
    if isinstance(value, bool) and hint in (int, float):  # Pydantic would read it as 0 or 1.
        raise ClbenchError(f"Bad value {label}={value}: it should be a number.")
    try:
        if isinstance(value, str) and value.startswith(("[", "{")) and hint is not str:
            return adapter.validate_json(value)
        return adapter.validate_python(value)
    except pydantic.ValidationError as error:
        raise ClbenchError(f"Bad value {label}={value}: {error.errors()[0]['msg']}.") from None
