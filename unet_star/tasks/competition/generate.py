"""A seeded benchmark of 3D U-Net instances in the competition's layout."""

from pathlib import Path

import numpy as np

from onnx_ops import load_model
from specs.vnnlib import ExtendedSpec, read_spec
from unet_star.files.atomic import result_folder
from unet_star.tasks.competition.export import Planar, exported
from unet_star.tasks.competition.spec import spec
from unet_star.tasks.competition.tiers import TIERS, Phantom
from unet_star.tasks.demo.phantom import SIZE, phantom

MODEL = Path(__file__).parents[1] / "demo" / "kidneys.onnx"
TIMEOUT = 300
TOTAL_TIMEOUT = 6 * 3600  # of one benchmark, by the competition's rules


def generate(
    out: Path | str,
    seed: int = 0,
    count: int = 12,
    timeout: float | None = None,
    *,
    planar: Planar = False,
    force: bool = False,
) -> Path:
    """Write a VNN-COMP benchmark of the demo's U-Net on new phantoms, and return the path of its `instances.csv`.

    That file lists the instances exported, for any tool. `extended.csv` lists the same ones as extended specs, and
    `tiers.csv` says how hard each is.

    Args:
        out: The folder to write.
        seed: The seed of the phantoms and their perturbations.
        count: The number of instances.
        timeout: The seconds for each instance. By default the longest, up to 300, that the competition's rules allow.
        planar: As for `export`.
        force: Replace an earlier benchmark in `out`.

    Examples:
        >>> unet_star.generate("benchmark", count=1).as_posix()
        'benchmark/instances.csv'
    """
    timeout = timeout or min(TIMEOUT, max(TOTAL_TIMEOUT // count, 1))
    model = load_model(MODEL)
    network = model.segmenter((1, SIZE, SIZE, SIZE))
    tables = {"instances.csv": "", "extended.csv": "", "tiers.csv": "name,tier,kinks,nearness,perturbation\n"}
    with result_folder(out, force) as folder:
        for name in ("onnx", "vnnlib", "extended"):
            (folder / name).mkdir()
        (folder / "extended/unet.onnx").write_bytes(MODEL.read_bytes())
        for index in range(count):
            random = np.random.default_rng([seed, index])
            image, _ = phantom(random)
            turn, place = divmod(index, len(TIERS))
            tier = TIERS[place]
            # A set with one parameter is decided exactly at any strength, so the last tier has none.
            is_line = (turn + place) % 2 == 0 and tier is not TIERS[-1]
            choice = Phantom(network, image).choose(tier, turn % 3 == 1, is_line, random)
            name = f"{tier.name}_{choice.kind}_{index}"
            path = spec(model, image, choice.text, 0, folder / f"extended/{name}.vnnlib")
            assert isinstance(extended := read_spec(path), ExtendedSpec)
            proto, plain = exported(model, extended, planar)
            (folder / f"onnx/{name}.onnx").write_bytes(proto.SerializeToString())
            (folder / f"vnnlib/{name}.vnnlib").write_text(plain, encoding="utf-8")
            tables["instances.csv"] += f"onnx/{name}.onnx,vnnlib/{name}.vnnlib,{timeout:g}\n"
            tables["extended.csv"] += f"extended/unet.onnx,extended/{name}.vnnlib,{timeout:g}\n"
            tables["tiers.csv"] += f'{name},{tier.name},{choice.kinks},{choice.nearness:.2f},"{choice.text}"\n'
        for name, rows in tables.items():
            (folder / name).write_text(rows, encoding="utf-8")
    return Path(out) / "instances.csv"
