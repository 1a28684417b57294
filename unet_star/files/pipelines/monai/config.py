"""A bundle's config as data. Values are resolved on demand, so what the pipeline does not need is never looked at."""

import builtins
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unet_star.errors import InputError
from unet_star.files.pipelines.monai.expressions import evaluate
from unet_star.files.pipelines.weights import read_checkpoint, read_settings

Id = tuple[str, ...]
MOST_VALUES = 100_000
DEEPEST = 60
_NOT_ARGUMENTS = {"_target_", "_disabled_", "_requires_", "_desc_", "_mode_"}


@dataclass(frozen=True, eq=False)
class Component(Mapping[str, Any]):
    """A class that the config names, and its arguments."""

    config: "Config"
    id: Id
    target: str
    given: tuple[str, ...]

    @property
    def name(self) -> str:
        """The class's name without MONAI's packages, and with the suffix `d` for a dictionary transform. Other packages
        stay."""
        name = self.target.rpartition(".")[2] if self.target.startswith("monai.") else self.target
        return re.sub(r"(?<=[a-z])(D|Dict)$", "d", name)

    def __getitem__(self, key: str) -> Any:
        if key not in self.given:
            raise KeyError(key)
        return self.config.value((*self.id, key))

    def __contains__(self, key: object) -> bool:
        return key in self.given

    def __iter__(self) -> Iterator[str]:
        return iter(self.given)

    def __len__(self) -> int:
        return len(self.given)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return self.name


class Config:
    """A bundle's config, whose references, macros and expressions are resolved on demand."""

    def __init__(self, root: Path, raw: dict[str, Any], including: "Config | None" = None) -> None:
        self.root = root
        self.raw = raw | {"bundle_root": "."}
        # The outermost config, which keeps the records of the files that it includes.
        self.first: Config = including.first if including else self
        self.files: list[Path] = []
        self.required: list[Any] = []  # the `_requires_` of the components so far, which MONAI runs first
        self._work = 0
        self._depth = 0
        self._values: dict[Id, Any] = {}
        self._sizes: dict[int, int] = {}  # by the identity of each list and dict among the values

    @classmethod
    def read(cls, root: Path, path: Path, including: "Config | None" = None) -> "Config":
        config = cls(root, read_settings(path), including)
        config.first.files.append(path)
        if edits := [key for key in map(str, config.raw) if re.search(r"^\+|#|::", key)]:
            raise InputError(f"{path} changes another entry with {edits[0]}, which is not supported; merge them")
        return config

    def has_resolved(self, id: Id) -> bool:
        return id in self._values

    def get(self, *names: str) -> Any:
        """The resolved value of the first of these entries that the config has, or None."""
        return next((self.value((name,)) for name in names if name in self.raw), None)

    def value(self, id: Id) -> Any:
        if id not in self._values:
            self.first._work += 1
            if self.first._work > MOST_VALUES or self.first._depth > DEEPEST:
                raise InputError(f"{'::'.join(id)[:80]} refers to itself, or the config is too large")
            self.first._depth += 1
            try:
                self._values[id] = self._resolved(id, self._entry(id))
            finally:
                self.first._depth -= 1
            if self._expanded(self._values[id]) > MOST_VALUES:
                raise InputError(f"{'::'.join(id)[:80]} has more than {MOST_VALUES:,} values with its references")
        return self._values[id]

    def _expanded(self, value: Any) -> int:
        """The size of a value with its references expanded, counted in items and in hundreds of characters."""
        if not isinstance(value, dict | list | tuple):
            return 1 + len(value) // 100 if isinstance(value, str) else 1
        if (key := builtins.id(value)) not in self._sizes:
            self._sizes[key] = 1 + sum(map(self._expanded, value.values() if isinstance(value, dict) else value))
        return self._sizes[key]

    def reference(self, text: str, origin: Id) -> Any:
        """Resolve the reference `@text`. Each separator at its start goes one level up from `origin`."""
        parts = text.replace("#", "::").split("::")
        up = next((index for index, part in enumerate(parts) if part), len(parts))
        # A macro is copied as text, so its references mean the entries of the config that includes it.
        return self.value((*origin[:-up], *parts[up:])) if up else self.first.value(tuple(parts))

    def file(self, name: str) -> Path:
        """The path in the bundle for a file that the config names. A path that leads outside means that name in
        `models`."""
        path = Path(os.path.normpath(name))
        is_outside = path.is_absolute() or ".." in path.parts
        return self.root / (Path("models", path.name) if is_outside else path)

    def has_file(self, name: str) -> bool:
        return self.file(name).exists()

    def checkpoint(self, name: str) -> Any:
        self.first.files.append(path := self.file(name))
        return read_checkpoint(path)

    def _entry(self, id: Id) -> Any:
        entry: Any = self.raw
        for part in id:
            if isinstance(entry, list):
                entry = dict(enumerate(entry))
            named = {str(key): value for key, value in entry.items()} if isinstance(entry, dict) else {}
            if part not in named:
                raise InputError(f"the config has no entry {'::'.join(id)}")
            entry = named[part]
        return entry

    def _resolved(self, id: Id, entry: Any) -> Any:
        if isinstance(entry, dict) and "_target_" in entry:
            return self._component(id, entry)
        if isinstance(entry, dict | list):
            items = entry.items() if isinstance(entry, dict) else enumerate(entry)
            values = {key: (item, self.value((*id, str(key)))) for key, item in items}
            kept = {key: value for key, (item, value) in values.items() if value is not None or not _is_built(item)}
            return kept if isinstance(entry, dict) else list(kept.values())
        match entry[:1] if isinstance(entry, str) else None:
            case "@":
                return self.reference(entry[1:], id)
            case "$":
                found = evaluate(entry[1:], lambda text: self.reference(text, id), self.checkpoint, self.has_file)
                is_harmless = id[-1] == "amp" or (isinstance(found, str) and found.startswith(("cpu", "cuda")))
                if "is_available" in entry and not is_harmless:
                    raise InputError(f"{'::'.join(id)[:80]} depends on whether there is a GPU; state its value")
                return found
            case "%":
                if other := re.fullmatch(r"%(.*\.(?:json|ya?ml))(?:#|::)(.*)", entry):
                    return Config.read(self.root, self.file(other[1]), self).value(tuple(re.split("#|::", other[2])))
                return self.reference(entry[1:], id)
        return entry

    def _component(self, id: Id, entry: dict[str, Any]) -> Component | None:
        """The `Component` for an entry with a `_target_`, or None if it is disabled."""
        component = Component(
            self, id, str(self.value((*id, "_target_"))), tuple(k for k in entry if k not in _NOT_ARGUMENTS)
        )
        if entry.get("_mode_", "default") != "default":
            raise InputError(f"{component.target} has _mode_ {entry['_mode_']}, which is not supported")
        disabled = "_disabled_" in entry and self.value((*id, "_disabled_"))
        if disabled.lower().strip() == "true" if isinstance(disabled, str) else disabled:
            return None
        self.first.required.append(entry.get("_requires_", []))
        return component


def _is_built(item: Any) -> bool:
    """Whether a config's item is a component or an expression. MONAI drops those from a list if they give None."""
    return (isinstance(item, dict) and "_target_" in item) or (isinstance(item, str) and item.startswith("$"))
