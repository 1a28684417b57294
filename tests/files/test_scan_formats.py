import os

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from tests.files.scan_files import OBLIQUE, ORIGIN, SPACING, SQUARE, VOXELS, assert_is, nifti, places, read, series
from unet_star import InputError
from unet_star.files.scans.arrays import as_labels
from unet_star.files.scans.folders import scans_in
from unet_star.files.scans.formats import write_scan
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.subject import read_subject
from unet_star.study.patients import find_scans

MODALITIES = np.stack([VOXELS, -VOXELS, 2 * VOXELS])
COMPONENTS = np.moveaxis(MODALITIES, 0, -1)


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"kind": nibabel.Nifti2Image},
        {"order": ">"},
        {"scl_slope": 0, "scl_inter": 100},
        {"scl_slope": np.nan, "scl_inter": np.nan},
        {"voxels": VOXELS // 4 - 5, "scl_slope": 4, "scl_inter": 20},
        {"voxels": VOXELS[None]},
        {"unit": 1e-3, "xyzt_units": 1 + 8},
        {"unit": 1e3, "xyzt_units": 3},
    ],
    ids=lambda form: "-".join(form),
)
def test_every_form_of_nifti_is_the_same_scan(form, tmp_path):
    assert_is(nifti(tmp_path / "CT.NII.GZ", direction=OBLIQUE, **form), direction=OBLIQUE)


@pytest.mark.parametrize("name", ["a.nii.gz", "a.hdr", "a.nrrd", "a.nhdr", "a.mha", "a.mhd"])
def test_what_simpleitk_writes_is_read_as_it_reads_it(name, tmp_path):
    mirrored = OBLIQUE * [1, -1, 1]
    sitk.WriteImage(read(nifti(tmp_path / "b.nii", direction=mirrored))[0], tmp_path / name)
    assert read(tmp_path / name)[0].IsSameImageGeometryAs(sitk.ReadImage(tmp_path / name))
    assert_is(tmp_path / name, direction=mirrored)


def test_a_qform_serves_where_there_is_no_sform(tmp_path):
    qform = {"qform_code": 1, "quatern_d": 1, "qoffset_x": 30, "qoffset_y": -12, "qoffset_z": 100}
    assert_is(nifti(tmp_path / "a.nii", direction=OBLIQUE, sform_code=0, **qform))
    assert_is(nifti(tmp_path / "b.nii", direction=0 * SQUARE, **qform))
    assert_is(nifti(tmp_path / "c.nii", direction=OBLIQUE, **qform), direction=OBLIQUE)


def test_a_scan_with_no_orientation_is_not_turned(tmp_path):
    path = nifti(tmp_path / "a.nii", sform_code=0)
    np.testing.assert_array_equal(read_subject(path, Preprocessing(axes="stored")).image[0], VOXELS)
    with pytest.raises(InputError, match="no orientation.*--axes stored"):
        read_subject(path)


def test_a_spacing_that_no_scan_has_is_refused_at_once(tmp_path):
    for spacing in 1e-9, 1e9:
        with pytest.raises(InputError, match="has a spacing of"):
            read(nifti(tmp_path / "a.nii", unit=spacing))
        with pytest.raises(InputError, match="has a spacing of"):
            Preprocessing(spacing=(1, 1, spacing))


@pytest.mark.parametrize(
    "text",
    [
        "a." * 20000 + "a = 1",
        "[" + "'a b' . " * 5000 + "a]",
        "x = {" + '"\\"".' * 9000 + "a = 1}",
        "fill = 0x" + "f" * 9000,
    ],
    ids=["key", "table", "inline", "number"],
)
def test_settings_that_would_take_long_are_refused_at_once(text, tmp_path):
    (tmp_path / "steps.toml").write_text(text)
    with pytest.raises(InputError, match="^steps.toml .* over 32 dotted parts"):
        Preprocessing.read(tmp_path / "steps.toml")


def test_a_folder_lists_each_scan_once_and_whatever_may_be_one(tmp_path):
    image = sitk.GetImageFromArray(VOXELS)
    for name in "a.hdr", "b.img.gz", "c.mhd", "d.nhdr", "e.nii.gz", "f.nrrd", "g.mha", "h.hdr", "i.nii.gz":
        sitk.WriteImage(image, tmp_path / name)
    for name in "e.nii.gz", "f.nrrd", "g.mha", "h.hdr", "h.img":
        (tmp_path / name).rename(tmp_path / name.upper())
    (tmp_path / "i.nii.gz").rename(tmp_path / "i.Nii.Gz")
    series(series(tmp_path, name="x"), name="y", SeriesInstanceUID="2.25.2")
    for name in "notes.txt", "README", ".DS_Store", "._E.NII.GZ", "lone.img", "lone.mgz", "zero.dcm":
        (tmp_path / name).touch()
    readable = ["E.NII.GZ", "F.NRRD", "G.MHA", "H.HDR", "a.hdr", "b.hdr.gz", "c.mhd", "d.nhdr", "x0", "y0"]
    assert [path.name for path in scans_in(tmp_path)] == sorted(
        [*readable, "i.Nii.Gz", "lone.img", "lone.mgz", "zero.dcm"]
    )
    for name in readable:
        np.testing.assert_array_equal(sitk.GetArrayFromImage(read(tmp_path / name)[0]), VOXELS)


@pytest.mark.parametrize("decimals", [2, 3, 5])
def test_rounded_cosines_change_no_voxel(decimals, tmp_path):
    assert_is(nifti(tmp_path / "a.nii", direction=OBLIQUE.round(decimals)), direction=OBLIQUE, within=10**-decimals)


def test_the_sform_wins_against_pixdim(tmp_path):
    assert_is(nifti(tmp_path / "a.nii", pixdim=np.ones(8)), note="0.7 x 0.9 x 2.5 by its sform and 1 x 1 x 1")


def test_a_sheared_sform_is_resampled_to_the_right_places(tmp_path):
    direction = np.array([[1, 0.1, 0], [0, 0.995, 0.1], [0, 0, 1]])
    index = np.moveaxis(np.indices((20, 20, 12)).T, 3, -1)
    voxels = np.float32(1000 + index @ (direction * SPACING).T @ [3, 5, 2])
    scan, notes = read(nifti(tmp_path / "a.nii", voxels, direction, pixdim=np.ones(8)))
    values, expected = sitk.GetArrayFromImage(scan), 1000 + (places(scan) - ORIGIN) @ [3, 5, 2]
    np.testing.assert_allclose(values[:, 5:-5, 4:-4], expected[:, 5:-5, 4:-4], atol=1e-2)
    assert "tilted" in notes


def nrrd(path, *lines):
    head = "NRRD0004", "type: short", "dimension: 3", "sizes: 8 6 12", "endian: little", "encoding: raw"
    path.write_bytes("\n".join([*head, *lines, "\n"]).encode() + VOXELS.tobytes())
    return path


@pytest.mark.parametrize(
    ("unit", "size"), [("microns", 1e3), ("µm", 1e3), ("cm", 0.1), ("m", 1e-3), ("mm", 1), ("", 1)]
)
def test_nrrd_lengths_become_millimetres(unit, size, tmp_path):
    (x, y, z), units = np.multiply(SPACING, size), f'"{unit}" ' * 3
    space = "space: LPS", f"space directions: ({x},0,0) (0,{y},0) (0,0,{z})", f"space units: {units}"
    assert_is(nrrd(tmp_path / "a.nrrd", *space, "space origin: ({},{},{})".format(*ORIGIN * size)))
    assert read(nrrd(tmp_path / "b.nrrd", f"spacings: {x} {y} {z}", f"units: {units}"))[
        0
    ].GetSpacing() == pytest.approx(SPACING)


def test_metaimage_lengths_become_millimetres(tmp_path):
    sitk.WriteImage(read(nifti(tmp_path / "a.nii", unit=1e3))[0], path := tmp_path / "a.mha")
    path.write_bytes(path.read_bytes().replace(b"DimSize", b"DistanceUnits = um\nDimSize"))
    assert_is(path)


def test_modalities_on_a_fourth_axis_or_in_numbered_files_are_channels(tmp_path):
    assert_is(nifti(tmp_path / "a.nii", MODALITIES), COMPONENTS, channels=3)
    assert_is(nifti(tmp_path / "vector.nii", MODALITIES[:, None]), COMPONENTS)
    files = [nifti(tmp_path / f"case_1.2_000{i}.nii.gz", voxels) for i, voxels in enumerate(MODALITIES)]
    sitk.WriteImage(sitk.JoinSeries([sitk.ReadImage(file) for file in files]), tmp_path / "b.mha")
    assert_is(tmp_path / "b.mha", COMPONENTS)
    assert_is(files[0], COMPONENTS, channels=3)
    assert_is(files[2], COMPONENTS, channels=3)
    assert_is(files[1], -VOXELS, channels=1)
    assert list(find_scans(tmp_path, 3)) == ["a", "b", "case_1.2_0000", "vector"] and len(find_scans(tmp_path, 1)) == 6
    for channels, cause in (2, "more files than"), (4, "0003.nii.gz is missing"):
        with pytest.raises(InputError, match=cause):
            read(files[0], channels=channels)
    nifti(files[1], direction=OBLIQUE)
    with pytest.raises(InputError, match="not on the grid"):
        read(files[0], channels=3)


@pytest.mark.parametrize("stored", [np.int16, np.uint8])
def test_labels_that_nibabel_stretched_are_whole(stored, tmp_path):
    labels = VOXELS // 4 % 5
    nibabel.save(nibabel.Nifti1Image(np.float32(labels.T), np.eye(4), dtype=stored), tmp_path / "a.nii")
    mask = sitk.GetArrayFromImage(read(tmp_path / "a.nii")[0])[None]
    assert (mask != labels).any() and np.array_equal(as_labels(mask), labels)
    for wrong in mask / 2, mask - 1, mask + 252:
        with pytest.raises(InputError, match="whole labels"):
            as_labels(wrong)


@pytest.mark.parametrize("name", [b"\xe9.nii.gz", b"\xe9.nrrd", b"\xe9.mhd", b"a.nhdr"])
def test_a_path_need_not_be_utf8(name, tmp_path):
    try:
        (folder := tmp_path / os.fsdecode(b"M\xfcller")).mkdir()
    except (OSError, UnicodeError):
        pytest.skip("this file system takes only UTF-8")
    write_scan(read(series(folder / "dicom"))[0], path := folder / os.fsdecode(name))
    assert_is(path)


def flipped_bit(path):
    content = bytearray(path.read_bytes())
    content[-6] ^= 1
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda at: nrrd(at / "a.nrrd", "spacings: 1 1 1", 'units: "pixel" "pixel" "pixel"'), "unit 'pixel'"),
        (lambda at: nifti(at / "a.nii", VOXELS[0]), "single slice"),
        (lambda at: nifti(at / "a.nii", np.stack([MODALITIES] * 2)), "shape"),
        (lambda at: nifti(at / "a.nii", np.complex64(VOXELS)), "not real numbers"),
        (lambda at: nifti(at / "a.nii", dim=[3, 30000, 30000, 30000, 1, 1, 1, 1]), "an image has from 1 to"),
        (lambda at: nifti(at / "a.nii", datatype=77), "damaged"),
        (lambda at: nifti(at / "a.nii", srow_x=[1, 0, 0, np.nan]), "span no volume"),
        (lambda at: flipped_bit(nifti(at / "a.nii.gz")), "damaged"),
    ],
)
def test_a_bad_file_is_refused(make, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read(make(tmp_path))
