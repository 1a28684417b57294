"""A task of TotalSegmentator, against nnU-Net's predictor between nibabel's and SciPy's own steps."""

import nibabel
import numpy as np
import pytest
from scipy import ndimage

from tests.pipelines.frameworks import nnunet_labels, save_nnunet, segmenter_of, write_scan
from unet_star.errors import InputError
from unet_star.files.pipelines.totalsegmentator import TASKS

pytest.importorskip("nnunetv2")


def save_task(root, name):
    """Returns the folder of its first dataset."""
    task = next(task for task in TASKS if task.name == name)
    for seed, dataset in enumerate(task.datasets):
        folder = root / f"Dataset{dataset}_TotalSegmentator_part/{task.trainer}__nnUNetPlans__3d_fullres"
        save_nnunet(
            folder, spacing=[task.spacing] * 3, reader="NibabelIOWithReorient", folds=(seed,), transpose=(2, 0, 1)
        )
        (folder / f"fold_{seed}").rename(folder / "fold_0")
    return next(root.glob(f"Dataset{task.datasets[0]}_*"))


def test_the_networks_of_a_task_are_one_model(tmp_path):
    direction = np.array([[0, 0, 1], [-1, 0, 0], [0, -1, 0]], float)
    scan = write_scan(tmp_path / "scan.nii.gz", direction=direction)
    segmenter = segmenter_of(save_task(tmp_path / "results", "total_mr"), scan)
    stored = nibabel.load(scan)
    image = nibabel.as_closest_canonical(stored)
    zoom = np.array(image.header.get_zooms(), float) / 1.5
    coarse = ndimage.zoom(image.get_fdata(), zoom, order=1, mode="nearest").astype(np.int32)
    nibabel.save(nibabel.Nifti1Image(coarse, image.affine / [*zoom, 1]), tmp_path / "coarse.nii.gz")
    painted = np.zeros(coarse.shape, np.uint8)
    for number, folder in enumerate(sorted(tmp_path.glob("results/*/*3d_fullres"))):
        labels = nnunet_labels(folder, tmp_path / "coarse.nii.gz", step=0.8)[0].T
        painted = np.where(labels > 0, labels + 2 * number, painted)
    fine = ndimage.zoom(painted, np.divide(image.shape, coarse.shape), order=0, mode="nearest")
    turn = nibabel.orientations.ornt_transform(
        nibabel.io_orientation(image.affine), nibabel.io_orientation(stored.affine)
    )
    theirs, ours = nibabel.apply_orientation(fine, turn).T, segmenter.run(segmenter.subject.image)
    assert (ours.labels() != theirs).sum() <= 2 and len(np.unique(theirs)) > 3
    assert (ours.margins(ours.labels()) >= 0).all() and (ours.margins(ours.labels() + 1) <= 0).all()
    assert ours.channels == 1 + len(segmenter.deployment.names) == 5
    with pytest.raises(InputError, match=r"whole numbers.*assess"):
        _ = segmenter.network


def test_a_task_needs_all_its_networks(tmp_path):
    first = save_task(tmp_path, "total_mr")
    next(tmp_path.glob("Dataset851*")).rename(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="Dataset851"):
        segmenter_of(first, write_scan(tmp_path / "scan.nii.gz"))
