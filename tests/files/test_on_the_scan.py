"""Masks are laid over the scan's own voxels, and results are written back onto them."""

import json
from dataclasses import asdict, replace

import nibabel
import numpy as np
import pytest
import scipy
import SimpleITK as sitk

from tests.files.scan_files import EVEN, OBLIQUE, VOXELS, along, nifti, series, turn
from unet_star.errors import InputError
from unet_star.files.scans.claims import envelope_on_scan, verdicts_on_scan
from unet_star.files.scans.images import write_on_scan
from unet_star.files.scans.placement import Placement
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.region import read_region
from unet_star.files.scans.subject import is_in_hounsfield, read_subject

STORED = Preprocessing(axes="stored")
TRUTH = (VOXELS > 300).astype(np.uint8)
SHIFTED = np.eye(4) + np.diag([2], 3)
FLIPPED = np.diag([-1.0, 1, 1, 1]) + np.diag([7], 3)


def two_forms(path, sform, voxels=VOXELS):
    image = nibabel.Nifti1Image(voxels.T, None)
    image.set_qform(np.eye(4), 1)
    image.set_sform(sform, 2)
    nibabel.save(image, path)
    return path


@pytest.mark.parametrize("sform", [SHIFTED, FLIPPED])
def test_a_mask_that_matches_either_form_lies_on_the_scans_voxels(sform, tmp_path):
    scan = two_forms(tmp_path / "scan.nii", sform)
    for form in np.eye(4), sform:
        mask = nibabel.Nifti1Image(TRUTH.T, form)
        subject = read_subject(scan, STORED, mask)
        np.testing.assert_array_equal(subject.truth, TRUTH)
        np.testing.assert_array_equal(read_region(mask, TRUTH.shape, subject.placement, subject.underlay), TRUTH)
        nibabel.save(mask, tmp_path / "field.nii")
        np.testing.assert_array_equal(subject.read_field(str(tmp_path / "field.nii"))[0], TRUTH)
    with pytest.raises(InputError, match="the sform and the qform place it differently"):
        read_subject(scan, STORED, nibabel.Nifti1Image(TRUTH.T[:4], np.eye(4)))


def test_a_stored_result_is_written_with_both_forms_and_no_other_field(tmp_path):
    scan = nibabel.load(two_forms(tmp_path / "scan.nii", FLIPPED))
    scan.header["descrip"] = b"Private"
    subject = read_subject(scan, Preprocessing(axes="LIP"))
    stored = Placement(**json.loads(json.dumps(asdict(subject.placement))))
    write_on_scan(subject.image, replace(subject, placement=stored), tmp_path / "out.nii")
    written = nibabel.load(tmp_path / "out.nii")
    np.testing.assert_array_equal(written.get_fdata().T, VOXELS)
    np.testing.assert_equal(written.get_qform(coded=True), (np.eye(4), 1))
    np.testing.assert_equal(written.get_sform(coded=True), (FLIPPED, 2))
    assert b"Private" not in (tmp_path / "out.nii").read_bytes()


def test_the_truth_is_whole_where_the_models_grid_is_not(tmp_path):
    subject = read_subject(nifti(tmp_path / "a.nii"), replace(STORED, size=(4, 8, 8)), nifti(tmp_path / "m.nii", TRUTH))
    np.testing.assert_array_equal(subject.truth, TRUTH)
    np.testing.assert_array_equal(subject.mask[:, 1:-1], TRUTH[4:8])
    z, y, x = subject.placement.nearest()
    assert z.tolist() == [-1] * 4 + [0, 1, 2, 3] + [-1] * 4 and y.tolist() == [1, 2, 3, 4, 5, 6] and x[7] == 7


@pytest.mark.parametrize(("shift", "cause"), [(3, "reaches beyond the scan"), (300, "another patient")])
def test_a_mask_beyond_the_scan_is_refused(shift, cause):
    scan = nibabel.Nifti1Image(VOXELS.T, np.eye(4))
    with pytest.raises(InputError, match=cause):
        read_subject(scan, STORED, nibabel.Nifti1Image(TRUTH.T, np.eye(4) + np.diag([shift], 3)))


def test_a_mask_on_another_grid_is_sampled_as_itk_does():
    scan = sitk.GetImageFromArray(np.zeros((24, 20, 22), np.int16))
    mask = sitk.GetImageFromArray(TRUTH)
    mask.SetOrigin((5.1, 6.2, 4.3))
    mask.SetSpacing((1.3, 0.9, 1.1))
    mask.SetDirection(OBLIQUE.ravel())
    expected = sitk.GetArrayFromImage(sitk.Resample(mask, scan, interpolator=sitk.sitkNearestNeighbor))
    np.testing.assert_array_equal(read_subject(scan, STORED, mask).truth, expected)


def test_a_tilted_scan_as_stored_keeps_its_voxels_and_affine(tmp_path):
    affine = np.eye(4) + np.diag([0, 0.4, 0], 1)
    scan = nibabel.Nifti1Image(VOXELS.T, affine)
    subject = read_subject(scan, STORED, nibabel.Nifti1Image(TRUTH.T, affine), as_stored=True)
    np.testing.assert_array_equal(subject.image[0], VOXELS)
    np.testing.assert_array_equal(subject.truth, TRUTH)
    assert not subject.notes and not subject.placement.is_square and subject.spacing == (1, 1, 1)
    write_on_scan(subject.mask, subject, tmp_path / "out.nii.gz")
    np.testing.assert_allclose(nibabel.load(tmp_path / "out.nii.gz").affine, affine)


def test_itk_reads_a_result_for_a_tilted_series_as_it_reads_the_series(tmp_path):
    folder = series(tmp_path / "ct", positions=along(EVEN), direction=turn(20, 0))
    theirs = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))
    subject = read_subject(folder, STORED, theirs > 300)
    write_on_scan(subject.mask, subject, tmp_path / "out.nii")
    written = sitk.ReadImage(tmp_path / "out.nii")
    assert written.IsSameImageGeometryAs(theirs, 1e-4, 1e-4)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(written), TRUTH)
    np.testing.assert_allclose(nibabel.load(tmp_path / "out.nii").affine[:3, 2], [0, 0, 2.5], atol=1e-5)


def test_uneven_slices_as_stored_are_those_that_itk_reads(tmp_path):
    folder = series(tmp_path / "ct", positions=along(np.where(EVEN > 15, 15 + (EVEN - 15) * 2, EVEN)))
    theirs = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))
    subject = read_subject(folder, STORED, theirs > 300, as_stored=True)
    np.testing.assert_array_equal(subject.image[0], sitk.GetArrayFromImage(theirs))
    np.testing.assert_array_equal(subject.truth, TRUTH)
    np.testing.assert_allclose(subject.placement.scan_spacing[::-1], theirs.GetSpacing())


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("spacing", [(2, 1, 3), (0.7, 1.6, 2)])
def test_claims_on_the_scan_hold_for_nearest_and_linear_interpolation(classes, spacing):
    random = np.random.default_rng(classes)
    steps = replace(STORED, spacing=spacing, size=(8, 9, 7))
    placement = read_subject(sitk.Image([20, 18, 19], sitk.sitkInt16), steps).placement
    scores = scipy.ndimage.uniform_filter(random.normal(size=(classes, *steps.size)), (1, 3, 3, 3))
    members = scores + 0.3 * random.normal(size=(1, *scores.shape)) + 0.02 * random.normal(size=(3, *scores.shape))
    reference = scores.argmax(0).astype(np.uint8)
    flips = members.argmax(1) != reference
    verdicts = np.where(flips.all(0), 1, 2 * flips.any(0)).astype(np.uint8)
    found = verdicts_on_scan(verdicts, reference, placement, is_binary=classes == 2)
    places = np.meshgrid(*placement.scan_places(), indexing="ij")
    for order in 0, 1:
        back = [
            np.argmax([scipy.ndimage.map_coordinates(one, places, order=order, mode="nearest") for one in each], 0)
            for each in (scores, *members)
        ]
        changed = np.array(back[1:]) != back[0]
        assert not changed.any(0)[found == 0].any() and changed.all(0)[found == 1].all()
    np.testing.assert_array_equal(envelope_on_scan(flips.any(0), reference, placement), found != 0)
    assert (found == 0).any() and (found[0] == 3).all() and (classes > 2 or (found == 1).any())


def test_units_are_asked_for_only_where_they_are_ambiguous(tmp_path):
    scan, window = nifti(tmp_path / "a.nii"), Preprocessing(clip=(0, 100))
    assert read_subject(scan, window).image.max() == VOXELS.max()
    assert read_subject(scan, replace(window, hounsfield=False)).image.max() == 100
    for steps in replace(window, scale=(0, 1)), Preprocessing(normalise=(1, 2)):
        with pytest.raises(InputError, match=r"--hounsfield.*--no-hounsfield"):
            read_subject(scan, steps)
    with pytest.raises(InputError, match="no --no-hounsfield"):
        Preprocessing(grid="monai", hounsfield=False)


def test_hounsfield_units_are_told_from_others(tmp_path):
    ct, scaled = series(tmp_path / "ct"), Preprocessing(clip=(-200, 800), scale=(-255, 255), hounsfield=True)
    soft_tissue = series(tmp_path / "soft", np.abs(VOXELS), RescaleIntercept=-1024)
    assert all(map(is_in_hounsfield, [read_subject(ct, scaled), read_subject(VOXELS), read_subject(soft_tissue)]))
    others = [
        read_subject(ct, replace(scaled, hounsfield=False)),
        read_subject(series(tmp_path / "mr", Modality="MR")),
        read_subject(series(tmp_path / "grey", VOXELS % 256, RescaleIntercept=0)),
        read_subject(VOXELS / VOXELS.std()),
    ]
    assert not any(map(is_in_hounsfield, others))
