"""Reruns the figures of docs/benchmarks.md, section by section.

    python benchmarks/all.py --list
    python benchmarks/all.py kidney artefacts --write

Each section is one script, whose tables are printed as it goes. With `--write`, their lines replace those of the page
that have the same heading and the same first cell. Figures in the page's prose are left to you. Exits with 1 if a
script fails, as one does on a wrong answer; such a section is not written.
"""

import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from measuring import new_parser

HERE = Path(__file__).resolve().parent
PAGE = HERE.parent / "docs/benchmarks.md"
TABLE = re.compile(r"(?:^\|.*\n)+", re.MULTILINE)
MARKS = " ‡"  # that end the first cell of a line from an earlier release


@dataclass(frozen=True)
class Section:
    words: str  # the script, and its arguments
    minutes: float  # roughly, on two cores
    reads_data: bool = True
    variable: str | None = None  # of the environment, without which the section is skipped

    def command(self, data: Path) -> list[str]:
        script, *words = self.words.split()
        return [sys.executable, str(HERE / script), *words, *(["--data", str(data)] if self.reads_data else [])]


SECTIONS = {
    "kidney": Section("kidney.py exact --groups paper wide 41 matched", 3),
    "kidney-beyond": Section("kidney.py exact --groups 39 40 42", 15),
    "kidney-models": Section("kidney.py models", 2),
    "artefacts": Section("artefacts.py", 1),
    "stages": Section("stages.py decided without", 7),
    "local-meshnet": Section("third_party.py local --models meshnet", 0.7),
    "local-blast": Section("third_party.py local --models blast_ct", 3.5),
    "local-others": Section("third_party.py local --models hippodeep_hippo hippodeep_head deepbet", 15),
    "whole": Section("third_party.py whole --models meshnet hippodeep_hippo blast_ct clinical128 dynunet32", 22),
    "fixed-size": Section("clinical.py fixed", 1),
    "gain": Section("deep.py", 90),
    "pipelines": Section("pipelines.py flips", 5),
    "documents": Section("pipelines.py documents", 10),
    "nnunet": Section("clinical_nnunet.py --size 204 164 150", 2),
    "nnunet-whole": Section("clinical_nnunet.py --alone", 11),
    "commands": Section("commands.py small clinical", 5),
    "rounding": Section("rounding.py meshnet obelisk classic32 paper32 dynunet32 monai_unet32 ibp_3_3_8", 2),
    "rounding-all": Section("rounding.py --details", 10),
    "normalisation": Section("normalisation.py", 2),
    "certificates": Section("certificates.py paper matched wide classic32 acasxu mnist_fc", 12),
    "planted-bugs": Section("planted_bugs.py", 8, reads_data=False),
    "coverage": Section("assess.py coverage", 1.3),
    "assess": Section("assess.py networks", 17),
    "limits": Section("limits.py --timeout 12", 4),
    "vnncomp": Section("vnncomp.py known --groups simp others", 3.5),
    "vnncomp-upsample": Section("vnncomp.py known --groups upsample", 4.5),
    "vnncomp-wider": Section("vnncomp.py known --groups wider", 5),
    "vnncomp-unsolved": Section("vnncomp.py unsolved", 4),
    "pitfalls": Section("vnncomp.py pitfalls", 2),
    "families": Section("vnncomp.py families", 1),
    "attention": Section("attention.py", 3, reads_data=False),
    "rival": Section("rival.py --out rival-results", 12, reads_data=False, variable="ABCROWN"),
    "mnist": Section("geometric.py adaptive --rows r30 t22 sc5_r5_b5 sh2_r2_sc2_b2", 3.6),
    "motion": Section("geometric.py motion", 1.8),
    "clinical": Section("clinical.py targets --rows 1 2 3", 1),
    "volumes": Section("clinical.py volumes --sizes 32 64 128 256", 1),
    "physicist": Section("physicist.py", 1.2),
}


def first_cell(line: str) -> str:
    return line.split("|")[1].strip(MARKS)


def updated(page: str, output: str) -> str:
    """The page with the lines of a script's tables in it. A table whose heading the page lacks is left out."""
    printed = {table.partition("\n")[0]: table.splitlines()[2:] for table in TABLE.findall(output)}

    def merged(table: re.Match[str]) -> str:
        heading, rule, *lines = table[0].splitlines()
        if heading not in printed:
            return table[0]
        by_first_cell = {first_cell(line): line for line in (*lines, *printed[heading])}
        return "\n".join([heading, rule, *by_first_cell.values(), ""])

    return TABLE.sub(merged, page)


def output_of(command: list[str]) -> str | None:
    """What a script prints, which is also passed on line by line; None if it fails."""
    lines = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            lines.append(line)
    return None if process.returncode else "".join(lines)


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="default all")
    parser.add_argument("--list", action="store_true", help="print each section's command and minutes, and run none")
    parser.add_argument("--write", type=Path, nargs="?", const=PAGE, metavar="PAGE", help="update the page's tables")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - SECTIONS.keys():
        parser.error(f"there is no section {unknown.pop()!r}; --list names them")
    failed = []
    for name in arguments.sections or SECTIONS:
        section = SECTIONS[name]
        print(f"{name}, about {section.minutes:g} min: {section.words}", flush=True)
        if arguments.list:
            continue
        if section.variable and section.variable not in os.environ:
            print(f"Skipped, since {section.variable} is not set.\n")
            continue
        started = time.perf_counter()
        if (output := output_of(section.command(arguments.data))) is None:
            failed.append(name)
        elif page := arguments.write:
            page.write_text(updated(page.read_text("utf-8"), output), "utf-8")
        print(f"{name} took {(time.perf_counter() - started) / 60:.1f} min.\n", flush=True)
    if failed:
        print(f"These failed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
