"""Which rows of several tables are about the same instance."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from unet_star.files.competition.tables import Instance, Key, Run


class ListedInstance(NamedTuple):
    key: Key
    repeat: int  # some benchmarks list an instance twice, and it then scores twice


def shared_keys(tables: Sequence[Sequence[Instance | Run]]) -> dict[Key, Key]:
    """Map each instance's key to one key for all tables. Files of one name are the same, unless their folders say
    otherwise."""
    namesakes = defaultdict(set)
    held = [{row.key for row in table} for table in tables]
    for key in set().union(*held):
        namesakes[key[0], PurePosixPath(key[1]).name, PurePosixPath(key[2]).name].add(key)
    keys: dict[Key, Key] = {}
    for group in namesakes.values():
        is_one = all(len(group & table) < 2 for table in held) and all(map(_may_be_one, zip(*group, strict=True)))
        shortest = min(group, key=lambda key: (len("".join(key)), key))
        keys |= {key: shortest if is_one else key for key in group}
    return keys


def _may_be_one(paths: Sequence[str]) -> bool:
    """Whether these paths may name one file: each relative one must end the longest. Absolute ones are another
    machine's."""
    relative = [path for path in paths if not path.startswith("/")]
    return all(f"/{max(relative, key=len)}".endswith(f"/{path}") for path in relative)


def measures_start_up(key: Key) -> bool:
    """Whether an instance is `test_nano`, the trivial one that the competition runs after each benchmark to time
    start-up."""
    return PurePosixPath(key[1]).name == "test_nano.onnx"


def by_entry(runs: Sequence[Run], keys: dict[Key, Key]) -> dict[ListedInstance, tuple[int, Run]]:
    """Each run and its row number, by instance and repeat, without the `test_nano` rows that only measure start-up."""
    entries = {}
    seen = Counter[Key]()
    for row, run in enumerate(runs, 1):
        key = keys[run.key]
        if not measures_start_up(key) or (run.category == "test" and not seen[key]):
            entries[ListedInstance(key, seen[key])] = row, run
            seen[key] += 1
    return entries
