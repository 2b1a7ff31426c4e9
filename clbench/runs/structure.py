"""What a `state_dict` leaves out: a module's layers, their sizes and their attributes.

With that, a network that has grown is rebuilt from a checkpoint. New layers are made from classes
that are already imported, and none of their code runs.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from clbench.config.identity.digest import OF_EVERY_MODULE, Digest
from clbench.runs import classes

Outline = dict[str, dict[str, Any]]
"""For each module by its path: its class, its members in order, and its attributes."""

_UNCHANGED: Any = object()
_FUNCTIONS = (FunctionType, BuiltinFunctionType)
_SAVED_OTHERWISE = {
    "training",
    "_modules",
    "_parameters",
    "_buffers",
    "_non_persistent_buffers_set",
}
_OF_RECURRENT_LAYERS = {"_flat_weights", "_flat_weight_refs"}


class Unbuildable(Exception):
    """Its text continues "it ..."."""


def outline(root: nn.Module) -> Outline:
    """Attributes are given by their digests."""
    first = {id(thing): path for path, thing in _named(root)}
    digests: dict[int, str] = {}

    def digest(value: Any) -> str:
        if id(value) not in digests:  # Many layers may hold one configuration.
            digests[id(value)] = Digest(value).text
        return digests[id(value)]

    def tensor(own: Tensor | None) -> Any:
        if own is None or nn.parameter.is_lazy(own):
            return None
        return [first[id(own)], list(own.shape), str(own.dtype).removeprefix("torch.")]

    return {
        path: {
            "class": classes.name_of(part),
            "modules": [[name, first.get(id(own))] for name, own in part._modules.items()],
            "parameters": [[name, tensor(own)] for name, own in part._parameters.items()],
            "buffers": [[name, tensor(own)] for name, own in part._buffers.items()],
            "transient": sorted(part._non_persistent_buffers_set),
            "attributes": {name: digest(value) for name, value in _attributes(part).items()},
        }
        for path, part in root.named_modules()
    }


def changes(root: nn.Module, since: Outline, pack: Callable[[Any], Any]) -> Outline:
    """Return what differs from an earlier outline. `pack` gives None for what it can't save."""
    found: Outline = {}
    for path, now in outline(root).items():
        then = since[path] if since.get(path, {}).get("class") == now["class"] else {}
        digests, values = now.pop("attributes"), _attributes(root.get_submodule(path))
        entry = {key: own for key, own in now.items() if then.get(key) != own}
        for name, digest in digests.items():
            if then.get("attributes", {}).get(name) != digest:
                unsaved = {"digest": digest, "name": getattr(values[name], "__name__", "")}
                entry.setdefault("attributes", {})[name] = pack(values[name]) or unsaved
        if entry:
            found[path] = entry
    return found


def _named(root: nn.Module) -> Iterator[tuple[str, Any]]:
    yield from (*root.named_modules(), *root.named_parameters(), *root.named_buffers())


def _attributes(part: nn.Module) -> dict[str, Any]:
    own = {
        name: value
        for name, value in vars(part).items()
        if name not in _SAVED_OTHERWISE | _OF_RECURRENT_LAYERS
        and (name not in OF_EVERY_MODULE or value)
    }
    return own | {name: part._buffers.get(name) for name in part._non_persistent_buffers_set}


class Builder:
    """Gives `root` the structure of `changes`, in place where it can. Values are loaded later."""

    def __init__(
        self, root: nn.Module | None, changes: Outline, model: nn.Module, device: torch.device
    ) -> None:
        self.changes, self.device = changes, device
        self.models = [*model.modules(), *(root.modules() if root is not None else ())]
        """Where a new layer may find its class, and attributes that couldn't be saved."""
        self.built: dict[str, Any] = {}
        self.placed: set[int] = set()
        self.new: set[str] = set()
        self.root = self._module("", root)

    def _module(self, path: str, part: nn.Module | None) -> nn.Module:
        entry = self.changes.get(path, {})
        if "class" in entry and not classes.is_a(part, entry["class"]):
            part = self._blank(entry["class"])
            self.new.add(path)
        elif id(part) in self.placed:  # It was tied to another, and no longer is.
            part = copy.deepcopy(part)
        assert part is not None
        self._place(path, part)
        if "transient" in entry:
            part._non_persistent_buffers_set = set(entry["transient"])
        for kind in "parameters", "buffers", "modules":
            members = getattr(part, f"_{kind}")
            before = dict(members)
            wanted = dict(entry[kind]) if kind in entry else dict.fromkeys(before, _UNCHANGED)
            members.clear()
            for name, own in wanted.items():
                where = f"{path}.{name}".lstrip(".")
                members[name] = self._member(kind, where, before.get(name), own)
        return part

    def _member(self, kind: str, path: str, present: Any, wanted: Any) -> Any:
        if wanted is _UNCHANGED:
            if present is None or id(present) in self.placed:
                return present
            return self._module(path, present) if kind == "modules" else self._place(path, present)
        if wanted is None:
            return None
        if kind == "modules":
            return self._module(path, present) if wanted == path else self.built[wanted]
        first, shape, dtype = wanted
        if first != path:  # It is tied to an earlier one.
            return self.built[first]
        empty = torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)
        if present is None or id(present) in self.placed:
            present = nn.Parameter(empty, requires_grad=False) if kind == "parameters" else empty
        elif present.shape != empty.shape:
            present.data = empty  # A strategy's own optimiser may refer to it.
        return self._place(path, present)

    def _place(self, path: str, thing: Any) -> Any:
        self.built[path] = thing
        self.placed.add(id(thing))
        return thing

    def _blank(self, name: str) -> nn.Module:
        found = {type(part) for part in self.models if classes.name_of(part) == name}
        kind = found.pop() if found else classes.find(name) or _local_class(name)
        if not (kind and issubclass(kind, nn.Module)):
            raise Unbuildable(f"has a {name}, and no such module class is imported")
        part = object.__new__(kind)
        nn.Module.__init__(part)
        return part

    def set_attributes(self, unpack: Callable[[Any, Any], Any]) -> None:
        """This comes last, as attributes may refer to layers."""
        for path, entry in self.changes.items():
            part = self.built[path]
            for name, saved in entry.get("attributes", {}).items():
                holder = part._buffers if name in part._buffers else vars(part)
                if isinstance(saved, list):
                    holder[name] = unpack(saved[0], holder.get(name))
                elif path in self.new or isinstance(holder.get(name), _FUNCTIONS):
                    if (found := self._like(part, name, saved)) is not None:
                        holder[name] = found
                    elif path in self.new:
                        raise Unbuildable(f"has a new {type(part).__name__} with an unsaved {name}")
            if isinstance(part, nn.RNNBase):
                part._init_flat_weights()

    def _like(self, part: nn.Module, name: str, saved: dict[str, str]) -> Any:
        """Return an equal attribute of any layer, or the function of that name, such as `relu`."""
        places = [vars(nn.functional), vars(sys.modules.get(type(part).__module__, nn))]
        functions = [place.get(saved["name"]) for place in places]
        functions.append(getattr(torch._C._VariableFunctions, saved["name"], None))
        others = [vars(other)[name] for other in [part, *self.models] if name in vars(other)]
        for value in others + [own for own in functions if isinstance(own, _FUNCTIONS)]:
            if Digest(value).text == saved["digest"]:
                return copy.deepcopy(value)
        return None


def _local_class(name: str) -> type | None:
    """Find a class that a function defined, if there is only one version of it."""
    kinds: list[type] = [nn.Module]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    found = {Digest(k).text: k for k in kinds if f"{k.__module__}:{k.__qualname__}" == name}
    return found.popitem()[1] if len(found) == 1 else None
