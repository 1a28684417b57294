"""The one command that reruns docs/benchmarks.md."""

import re

from tests.benchmarks.tiny_data import flips


def test_a_section_rewrites_its_own_lines_of_the_page(load, data, page, tmp_path, monkeypatch):
    everything = load("all")
    monkeypatch.setitem(everything.SECTIONS, "artefacts", everything.Section("artefacts.py 1 --workers 1", 1))
    (copy := tmp_path / "page.md").write_text(page, "utf-8")
    monkeypatch.setattr("sys.argv", ["all.py", "artefacts", "--data", str(data), "--write", str(copy)])
    assert not everything.main()
    pairs = zip(page.splitlines(), copy.read_text("utf-8").splitlines(), strict=True)
    (changed,) = (new for old, new in pairs if old != new)
    assert changed.startswith(f"| `offset low=-2.5 high=2.5` | {flips(-2.5, 2.5).sum()} | 0 |")


def test_a_section_that_fails_writes_nothing(script, page, tmp_path):
    (copy := tmp_path / "page.md").write_text(page, "utf-8")
    assert script("all.py", "kidney", "--data", tmp_path, "--write", copy).code == 1
    assert copy.read_text("utf-8") == page


def test_new_lines_are_added_and_other_tables_left_out(load):
    page = "Text\n\n| A | B |\n|---|---|\n| x ‡ | 1 |\n| y ‡ | 2 |\n\nMore\n"
    output = "| A | B |\n|---|---|\n| z | 5 |\n| x | 3 |\n\n| C |\n|---|\n| y |\n"
    assert (
        load("all").updated(page, output) == "Text\n\n| A | B |\n|---|---|\n| x | 3 |\n| y ‡ | 2 |\n| z | 5 |\n\nMore\n"
    )


def test_the_page_names_every_section_and_its_tables_have_their_own_headings(load, page):
    everything = load("all")
    named = {word for words in re.findall(r"`all\.py ([\w -]+)`", page) for word in words.split()}
    assert named == everything.SECTIONS.keys()
    assert all((everything.HERE / section.words.split()[0]).is_file() for section in everything.SECTIONS.values())
    headings = [table.partition("\n")[0] for table in everything.TABLE.findall(page)]
    assert len(set(headings)) == len(headings)
