import re
import runpy
import shlex
from pathlib import Path

from unet_star import Result

ROOT = Path(__file__).parents[2]


def test_the_tutorial_runs_as_written(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text("utf-8"), re.S):
        if language == "toml":
            Path("release.toml").write_text(block)
        else:
            for program, *words in map(shlex.split, block.replace("\\\n", "").splitlines()):
                if program == "python":
                    runpy.run_path(str(ROOT / words[0]), run_name="__main__")
                else:
                    assert (done := run(*words)).code == 0, done.err
    report = Result.read("patient1").report
    assert report["counts"]["unstable"] > 0 and report["dice_with_mask"]["clean"] > 0.7
    assert all(Path(name, "report.html").exists() for name in ("patient1", "tolerance"))
    assert "Passed statistically, for a random scan." in Path("release/report.html").read_text("utf-8")
