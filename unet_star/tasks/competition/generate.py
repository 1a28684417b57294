"""A seeded benchmark of 3D U-Net instances in the competition's layout."""

from pathlib import Path

import numpy as np

from onnx_ops import load_model
from specs.vnnlib import ExtendedSpec, read_spec
from unet_star.files.atomic import result_folder
from unet_star.tasks.competition.export import exported
from unet_star.tasks.competition.spec import spec
from unet_star.tasks.demo.phantom import SIZE, phantom

MODEL = Path(__file__).parents[1] / "demo" / "kidneys.onnx"
KINDS = ("beam-hardening", "patch", "darkening")
SHARES = (0.0, 0.02)


def generate(out: Path | str, seed: int = 0, count: int = 12, timeout: float = 300, *, force: bool = False) -> Path:
    """Write `count` instances of the demo's U-Net on new phantoms, and return the path of `instances.csv`.

    That file lists them exported, for any tool. `extended.csv` lists the same instances as extended specs.
    """
    model, tables = load_model(MODEL), {"instances.csv": "", "extended.csv": ""}
    with result_folder(out, force) as folder:
        for name in ("onnx", "vnnlib", "extended"):
            (folder / name).mkdir()
        (folder / "extended/unet.onnx").write_bytes(MODEL.read_bytes())
        for index in range(count):
            random, kind = np.random.default_rng([seed, index]), KINDS[index % len(KINDS)]
            image, _ = phantom(random)
            name, text = f"{kind}_{index}", _perturbation(kind, image, random)
            path = spec(model, image, text, SHARES[index % len(SHARES)], folder / f"extended/{name}.vnnlib")
            assert isinstance(extended := read_spec(path), ExtendedSpec)
            proto, plain = exported(model, extended)
            (folder / f"onnx/{name}.onnx").write_bytes(proto.SerializeToString())
            (folder / f"vnnlib/{name}.vnnlib").write_text(plain, encoding="utf-8")
            tables["instances.csv"] += f"onnx/{name}.onnx,vnnlib/{name}.vnnlib,{timeout:g}\n"
            tables["extended.csv"] += f"extended/unet.onnx,extended/{name}.vnnlib,{timeout:g}\n"
        for name, rows in tables.items():
            (folder / name).write_text(rows, encoding="utf-8")
    return Path(out) / "instances.csv"


def _perturbation(kind: str, image: np.ndarray, random: np.random.Generator) -> str:
    """Strengths span orders of magnitude, so that some instances hold and some do not."""
    strength = 10 ** random.uniform(-2, 0)
    if kind == "beam-hardening":
        first = random.integers(SIZE // 4, SIZE // 2)
        return f"beam-hardening low=0 high={20 * strength:.3f} slices={first},{first + random.integers(1, 8)}"
    if kind == "patch":
        z, y, x = random.integers(SIZE // 4, 3 * SIZE // 4, 3)
        level = image[z : z + 3, y : y + 3, x : x + 3].mean()
        return f"patch corner={z},{y},{x} size=3 low={level - 80 * strength:.2f} high={level + 80 * strength:.2f}"
    threshold = np.sort(image, axis=None)[-1 - int(100 * strength)] - 0.5
    return f"darkening threshold={threshold} eps={random.uniform(0.05, 1):.2f}"
