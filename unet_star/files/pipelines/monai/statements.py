"""What a bundle does when it is run, and so which weights it loads."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from unet_star.errors import InputError
from unet_star.files.pipelines.monai.config import Component, Config
from unet_star.files.pipelines.monai.expressions import evaluate, parsed

ENTRIES = ("initialize", "run", "evaluating", "inference", "finalize")
_HARMLESS = re.compile(
    r"None|@evaluator\.run\(\)|setattr\(torch\.backends\.[^()]*\)|(monai\.utils\.)?set_determinism\([^()]*\)"
)


class Statements:
    """Reads the statements that a bundle runs, to find the weights that it loads."""

    def __init__(self, config: Config, network: Component, handlers: list[Component]) -> None:
        self.config = config
        self.network = network
        self.loads: list[tuple[Path, str | None]] = []  # each file, and the network's key in it
        for handler in handlers:
            if handler.name == "CheckpointLoader":
                self._load_by(handler)
        for text in self._texts([*(config.raw.get(name, []) for name in ENTRIES), *config.required], set()):
            if not re.match(r"(import|from) ", text):
                self._read(*parsed(text))
        if len(set(self.loads)) > 1:
            raise InputError("a bundle that loads weights more than once is not supported")

    @property
    def weights(self) -> tuple[Path, str | None]:
        return self.loads[0] if self.loads else (self.config.file("models/model.pt"), "model")

    def _texts(self, entry: Any, seen: set[int | str]) -> Iterator[str]:
        """Yield the text of each `$` statement in an entry, following lists and references. `seen` stops cycles."""
        if isinstance(entry, list):
            if id(entry) not in seen:
                seen.add(id(entry))
                for one in entry:
                    yield from self._texts(one, seen)
        elif isinstance(entry, str) and entry.startswith("$"):
            yield entry[1:]
        elif isinstance(entry, str) and entry.startswith("@") and entry[1:] in self.config.raw:
            if entry not in seen:
                seen.add(entry)
                yield from self._texts(self.config.raw[entry[1:]], seen)
        elif isinstance(entry, dict) or (isinstance(entry, str) and entry.startswith(("@", "%"))):
            name = entry.get("_target_", "an entry") if isinstance(entry, dict) else entry
            raise _unknown(str(name))

    def _read(self, statement: ast.expr, references: list[str]) -> None:
        def written(node: ast.expr) -> str:
            return re.sub(r"\b_(\d+)\b", lambda number: f"@{references[int(number[1])]}", ast.unparse(node))

        def value(node: ast.expr) -> Any:
            return evaluate(written(node), lambda name: self.config.reference(name, ()), self.config.checkpoint)

        text = written(statement)
        match statement:
            case ast.IfExp(test, first, second) if re.fullmatch(r"@[\w#:]+", written(test)):
                return self._read(first if value(test) else second, references)
            case ast.Call(ast.Name(), [_]) if text.endswith("(@evaluator)") and text.startswith("@"):
                if isinstance(loader := value(statement.func), Component) and loader.name == "CheckpointLoader":
                    return self._load_by(loader)
            case ast.Call(ast.Attribute(ast.Name() as target, "load_state_dict"), [source]):
                key = None
                if isinstance(source, ast.Subscript):
                    key = value(source.slice)
                    source = source.value
                if (
                    isinstance(source, ast.Call)
                    and written(source.func) == "torch.load"
                    and value(target) is self.network
                ):
                    return self.loads.append((self.config.file(value(source.args[0])), key))
        if re.search(r"load_state_dict|@checkpointloader", text):
            raise InputError(f"loading weights by ${text[:200]} is not supported")
        if not _HARMLESS.fullmatch(text):
            raise _unknown(f"${text}")
        return None

    def _load_by(self, loader: Component) -> None:
        if not (keys := [key for key, target in loader["load_dict"].items() if target is self.network]):
            raise InputError("a CheckpointLoader that does not load the network is not supported")
        self.loads += [(self.config.file(loader["load_path"]), key) for key in keys]


def _unknown(statement: str) -> InputError:
    return InputError(f"the bundle also runs {statement[:200]}, which may change its labels; remove it if it does not")
