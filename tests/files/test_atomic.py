from pathlib import Path

import pytest

from unet_star.errors import InputError
from unet_star.files.atomic import result_folder


def write(out, force=False, **files):
    with result_folder(out, force) as folder:
        for name, text in files.items():
            (folder / name).write_text(text)


def contents(folder):
    return {path.name: path.read_text("utf-8") for path in folder.iterdir() if path.name != ".unet-star"}


def test_force_replaces_the_result_and_keeps_what_a_user_added(tmp_path):
    write(tmp_path, a="old", b="old")
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "report.html").write_text("stale")
    with pytest.raises(InputError, match="--force"):
        write(tmp_path, a="new")
    write(tmp_path, force=True, a="new")
    assert contents(tmp_path) == {"a": "new", "notes": "mine"}
    with pytest.raises(InputError, match="would be lost"):
        write(tmp_path, force=True, a="newer", notes="theirs")
    assert contents(tmp_path) == {"a": "new", "notes": "mine"}


@pytest.mark.parametrize("name", [".", "notes", "notes/below"])
def test_force_never_touches_anything_else(name, tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(InputError):
        write(tmp_path / name, force=True, a="new")
    assert contents(tmp_path) == {"notes": "mine"}


def test_a_failure_leaves_no_folder(tmp_path):
    with pytest.raises(KeyboardInterrupt), result_folder(tmp_path / "deep" / "out") as folder:
        (folder / "half").touch()
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_a_failure_while_replacing_restores_the_earlier_result(tmp_path, monkeypatch):
    write(tmp_path, a="old", b="old")
    rename = Path.rename

    def fail_on_the_new_b(source, target):
        if source.parts[-2:] == ("new", "b"):
            raise OSError("the disk failed")
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", fail_on_the_new_b)
    with pytest.raises(OSError, match="disk"):
        write(tmp_path, force=True, a="new", b="new")
    assert contents(tmp_path) == {"a": "old", "b": "old"}
