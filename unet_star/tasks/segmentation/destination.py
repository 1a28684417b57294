"""Where a result goes, and whether one that is there already can be built on. Every task resumes through this."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from unet_star.errors import InputError
from unet_star.files.atomic import MANIFEST, check_destination, files_of, result_folder
from unet_star.results.folder import SHARED_IMAGE, SHARED_MODEL, read_report
from unet_star.results.reports import Asked
from unet_star.revision import REVISION
from unet_star.study.identity import differences
from unet_star.study.perturbation import is_code
from unet_star.study.segmenter import DeployedModel

MADE_AGAIN = "The earlier result here was made by the rules of an earlier release, so nothing was taken over from it."


@dataclass(frozen=True)
class Destination:
    """A result folder, and whether what it holds may be replaced or resumed."""

    folder: Path
    force: bool = False  # an earlier result of any question may be replaced
    resume: bool = False  # one of the same question is built on
    shared_model: str | None = None  # where a part finds its model and its image, seen from its folder
    shared_image: str | None = None
    is_part: bool = False

    @classmethod
    def of(cls, out: Path | str, force: bool, resume: bool) -> "Destination":
        """The destination for the folder `out`. Refuses at once a folder that cannot be written."""
        destination = cls(Path(out).resolve(), force, resume)
        check_destination(destination.folder, destination.may_replace)
        return destination

    @property
    def may_replace(self) -> bool:
        return self.force or self.resume

    def part(self, name: str, shares_image: bool = False) -> "Destination":
        """The destination for a subfolder. Any result there that answers another question is replaced."""
        model = self.shared_model and f"../{self.shared_model}"
        image = f"../{SHARED_IMAGE}" if shares_image else None
        return Destination(self.folder / name, True, self.resume, model, image, is_part=True)

    def sharing(self, model: DeployedModel, name: str = SHARED_MODEL) -> "Destination":
        """Store a model once for all parts of this folder, and return the destination that refers to it."""
        if model.is_users_code:
            return self
        with result_folder(self.folder / name, force=True) as staged:
            return replace(self, shared_model=f"{name}/{model.save(staged)}")

    def earlier(self, asked: Asked) -> Any:
        """The report in this folder, if the run may build on it. One of another question is refused unless forced."""
        if not self.resume:
            return None
        if not (self.folder / "report.json").exists():
            if not self.force and self.folder.is_dir() and any(file.name != MANIFEST for file in files_of(self.folder)):
                raise InputError(f"{self.folder} holds a result of another command; give --force to replace it")
            return None
        try:
            stored = read_report(self.folder)
            if changes := differences(stored, asked) if "identity" in stored else ["command"]:
                raise InputError(
                    f"cannot resume {self.folder}, which differs in {' and '.join(changes)}; give --force to replace it"
                )
        except InputError:
            if self.force:
                return None
            raise
        return stored if stored["revision"] == REVISION and not not_repeatable(asked) else None

    def is_outdated(self) -> bool:
        """Whether a run that was to be resumed is of an earlier revision."""
        try:
            return self.resume and read_report(self.folder).get("revision", REVISION) < REVISION
        except InputError:
            return False


def not_repeatable(asked: Asked) -> list[str]:
    """Which of "model" and "perturbation" are the user's own code, of which no hash tells whether it has changed."""
    inputs = asked["inputs"]
    is_own_code = {
        "model": inputs["model"]["content_sha256"] is None,
        "perturbation": any(is_code(text) for text in inputs.get("perturbations", ())),
    }
    return [name for name, is_own in is_own_code.items() if is_own]
