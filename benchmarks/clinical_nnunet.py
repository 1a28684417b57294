"""One input of clinical size through nnU-Net's own predictor and through ours: time, memory, and labels that differ."""

import argparse
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from clinical_inputs import clinical_inputs

RUNNERS = ("nnunet", "unet-star")


def in_nnunet(model: Path, scan: Path, cores: int) -> np.ndarray:
    import torch
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    torch.set_num_threads(cores)
    predictor = nnUNetPredictor(use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model), ["all"])
    image = sitk.ReadImage(scan)
    voxels = sitk.GetArrayFromImage(image)[None].astype(np.float32)
    return timed("nnunet", lambda: predictor.predict_single_npy_array(voxels, {"spacing": image.GetSpacing()[::-1]}))


def in_unet_star(model: Path, scan: Path, cores: int) -> np.ndarray:
    from unet_star import Deployment, Options
    from unet_star.study.segmenter import open_model

    opened = open_model(model, deployment=Deployment(disable_tta=True))
    segmenter = opened.on(opened.read(scan, None, 4), Options(workers=cores))
    segmenter.prepare(moves=False)
    print("planned:", segmenter.cost())
    labels = timed("unet-star", lambda: segmenter.clean().labels())
    patched = segmenter.subject.image.copy()
    patch = np.s_[70:73, 250:253, 200:203]
    patched[:, *patch] = 250
    print("planned:", segmenter.cost(patch))
    timed("unet-star, a 3³ patch", lambda: segmenter.run(patched).labels())
    return labels


def timed(name: str, run) -> np.ndarray:
    wall, used = time.perf_counter(), time.process_time()
    labels = run()
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    seconds = f"{time.perf_counter() - wall:.0f} s, {time.process_time() - used:.0f} CPU s"
    print(f"{name}: {seconds}, {gigabytes:.1f} GB", flush=True)
    return labels


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--only", choices=RUNNERS, help="run one in this process, and keep its labels")
    parser.add_argument("--cores", type=int, default=2)
    arguments = parser.parse_args()
    model, _ = clinical_inputs(arguments.data, arguments.out)
    if arguments.only:
        runner = in_nnunet if arguments.only == "nnunet" else in_unet_star
        labels = runner(model, arguments.out / "ct.nii.gz", arguments.cores)
        np.savez_compressed(arguments.out / f"{arguments.only}.npz", labels=labels)
    else:
        for name in RUNNERS:
            subprocess.run([sys.executable, *sys.argv, "--only", name], check=True)
        theirs, ours = (np.load(arguments.out / f"{name}.npz")["labels"] for name in RUNNERS)
        print(f"{np.count_nonzero(theirs != ours):,} voxels differ; nnU-Net segments {np.count_nonzero(theirs):,}")
