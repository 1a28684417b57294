"""A protocol as its TOML file states it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from specs import SpecError
from specs.perturbations import field_files, with_files
from specs.phrase import suggestion
from unet_star.errors import InputError
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.subject import Subject
from unet_star.files.settings import check_keys, read_settings
from unet_star.study.hashes import Named, identify
from unet_star.study.limits import MEASURES, SETTINGS, Limits, UnknownStructureError
from unet_star.study.perturbation import texts_of
from unet_star.tasks.segmentation.assessment.design import Sampling

FORMAT = 2  # adds limits for a structure, and further kinds of limit
BUILT_IN = {name: Path(__file__).with_name(f"{name}.toml") for name in ("ct", "mr")}
UNITS = ("HU", "scan", "model")
MOST_ARTEFACTS = 50
LONGEST_WORDS = 200
_IN_A_VOLUME = ("slice-thickness", "anisotropy", "kspace-motion")
_SAMPLING = [one.name for one in fields(Sampling)]
_KEYS = ("name", "extends", "units", "limits", "artefact", *_SAMPLING)


class ProtocolError(InputError):
    """A protocol is faulty, or does not fit the scan or the model."""


@dataclass(frozen=True)
class Artefact:
    """One entry of a protocol: its perturbations and their limits."""

    name: str
    texts: list[str]  # applied together, in order
    limits: Limits
    source: str  # where its strength comes from
    needs_volume: bool = False

    def suits(self, subject: Subject) -> bool:
        """Whether the artefact applies to this image. Some built-in ones need a volume with a spacing."""
        return not self.needs_volume or bool(subject.spacing and subject.image.shape[1] > 1)


@dataclass(frozen=True)
class Battery:
    """A protocol: its artefacts, their units, and how their inputs are drawn."""

    file: Named = field(compare=False)  # name and hash as read, since it may be edited during a run
    name: str
    units: str | None  # of the strengths; None leaves that to the preprocessing
    sampling: Sampling
    artefacts: list[Artefact]

    @classmethod
    def read(cls, source: Path | str) -> "Battery":
        """Read the built-in protocol `ct` or `mr`, or a protocol's TOML file."""
        path = BUILT_IN.get(source.lower(), Path(source)) if isinstance(source, str) else source
        if not path.is_file():
            raise InputError(f"there is no protocol {source}; give {', '.join(BUILT_IN)} or a TOML file")
        settings = read_settings(path, "protocol", FORMAT, _KEYS)
        with blaming(str(path)):
            return cls._of(path, settings)

    def sampled(self, **settings: float | None) -> "Battery":
        """A copy of the protocol with its risk, confidence or seed replaced, where one is given."""
        given: Any = {name: value for name, value in settings.items() if value is not None}
        return replace(self, sampling=replace(self.sampling, **given))

    def in_its_units(self, steps: Preprocessing | None) -> Preprocessing | None:
        """The preprocessing with `hounsfield` set by the protocol's units, so that artefacts in scan units precede the
        window."""
        if not (steps and self.units and (steps.clip or steps.normalise)):
            return steps
        return replace(steps, hounsfield=self.units != "model")

    @classmethod
    def _of(cls, path: Path, settings: dict[str, Any]) -> "Battery":
        shared, entries = settings.get("limits", {}), settings.get("artefact", [])
        if not (isinstance(shared, dict) and isinstance(entries, list) and all(type(one) is dict for one in entries)):
            raise InputError("write [limits] once, and [[artefact]], with two brackets, above each artefact")
        with blaming("[limits]"):
            common = Limits.of(shared)
        base = cls.read(name) if (name := _choice(settings, "extends", tuple(BUILT_IN))) else None
        units = _choice(settings, "units", UNITS) or (base.units if base else None)
        if base and base.units == "HU" != units:
            raise InputError(f"the strengths of {name} are in HU, so units cannot be {units!r}")
        own = [_artefact(number, entry, common, path.parent) for number, entry in enumerate(entries, 1)]
        if len({one.name for one in own}) < len(own):
            raise InputError("two artefacts have the same name")
        inherited = [replace(one, limits=one.limits.overridden_by(common)) for one in base.artefacts] if base else []
        artefacts = list({one.name: one for one in (*inherited, *own)}.values())
        if not 0 < len(artefacts) <= MOST_ARTEFACTS:
            raise InputError(f"a protocol has from 1 to {MOST_ARTEFACTS} of [[artefact]], not {len(artefacts)}")
        for one in artefacts:
            with blaming(one.name):
                one.limits.check_tolerances()
        sampling = {key: settings[key] for key in _SAMPLING if key in settings}
        if wrong := [key for key, value in sampling.items() if type(value) not in (int, float)]:
            raise InputError(f"{wrong[0]} needs a number, not {sampling[wrong[0]]!r}")
        return cls(identify(path), _words(settings, "name") or path.stem, units, Sampling(**sampling), artefacts)


@contextmanager
def blaming(where: str) -> Iterator[None]:
    try:
        yield
    except (InputError, SpecError) as error:
        kind = UnknownStructureError if isinstance(error, UnknownStructureError) else ProtocolError
        raise kind(f"{where}: {error}") from error


def _artefact(number: int, entry: dict[str, Any], common: Limits, folder: Path) -> Artefact:
    """Parse one [[artefact]] table, on top of the `common` limits. A field's file is looked for in the protocol's
    `folder`."""
    check_keys(entry, ("name", "perturb", "source", "limits", *SETTINGS), where := f"artefact {number}")
    with blaming(where):
        texts = given if isinstance(given := entry.get("perturb", []), list) else [given]
        if not (texts and all(isinstance(text, str) for text in texts)):
            raise InputError('needs perturb = "TEXT", or a list of texts that apply together')
        files = {name: str(folder / Path(name).expanduser()) for name in field_files(texts)}
        if not isinstance(tables := entry.get("limits", {}), dict):
            raise InputError("write [artefact.limits.NAME] above the limits of a structure")
        if not (
            limits := common.overridden_by(Limits.of(tables | {key: entry[key] for key in SETTINGS if key in entry}))
        ):
            raise InputError(f"has no limit; give it or [limits] one of {', '.join(MEASURES)}")
        name = _words(entry, "name") or ", then ".join(texts_of(texts))
        needs_volume = folder == Path(__file__).parent and texts[0].startswith(_IN_A_VOLUME)
        return Artefact(name, with_files(texts, files), limits, _words(entry, "source"), needs_volume)


def _words(settings: dict[str, Any], key: str) -> str:
    if not isinstance(words := settings.get(key, ""), str) or len(words) > LONGEST_WORDS:
        raise InputError(f"{key} needs a text in quotes, of at most {LONGEST_WORDS} characters")
    return " ".join(words.split())


def _choice(settings: dict[str, Any], key: str, choices: tuple[str, ...]) -> str | None:
    if not (word := _words(settings, key)):
        return None
    if not (chosen := {choice.lower(): choice for choice in choices}.get(word.lower())):
        raise InputError(f"{key} cannot be {word!r}; {suggestion(word, choices)}")
    return chosen
