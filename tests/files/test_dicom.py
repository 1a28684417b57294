import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import encaps, uid

from tests.files.scan_files import (
    EVEN,
    OBLIQUE,
    ORIGIN,
    VOXELS,
    along,
    assert_is,
    dicom_file,
    enhanced,
    places,
    read,
    series,
    turn,
)
from unet_star import InputError
from unet_star.files.scans.dicom_codecs import decompressed
from unet_star.files.scans.dicom_frames import frames_of, stored_values

SHUFFLED = np.random.default_rng(0).permutation(12)
SLOPES = (1, 0.5, 2, 4) * 3
HEAD = np.cumsum([0, 2.5, 2.5, 2.5, 2.5, 2.5, 3.75, 5, 5, 5, 5, 5])  # thin slices through the base of the skull
GRADIENT = np.array([30, 50, 20])


@pytest.mark.parametrize("order", [range(12), range(11, -1, -1), SHUFFLED])
def test_frames_are_placed_by_position_and_rescaled_one_by_one(order, tmp_path):
    assert_is(enhanced(tmp_path / "ct.dcm", order, direction=OBLIQUE, slopes=SLOPES), direction=OBLIQUE)
    assert_is(tmp_path, direction=OBLIQUE)


def test_a_compressed_file_keeps_each_frames_slope(tmp_path):
    file = pydicom.dcmread(path := enhanced(tmp_path / "ct.dcm", SHUFFLED, slopes=SLOPES))
    file.compress(uid.RLELossless)
    file.save_as(path)
    assert_is(path)


@pytest.mark.parametrize("name", ["RLE", "bigendian", "implicit", "jp2klossless", "jpeg_ls_lossless"])
def test_every_encoding_gives_the_same_values(name):
    samples = Path(pydicom.__file__).parent / "data" / "test_files"
    values = stored_values(frames_of(samples / f"MR_small_{name}.dcm")[0])
    np.testing.assert_array_equal(values[0, 0], pydicom.dcmread(samples / "MR_small.dcm").pixel_array)


@pytest.mark.parametrize("name", ["JPGExtended", "693_J2KI", "J2K_pixelrep_mismatch", "SC_rgb_jpeg_gdcm"])
def test_compressed_pixels_are_those_that_simpleitk_decodes(name, tmp_path):
    file = pydicom.dcmread(Path(pydicom.__file__).parent / "data" / "test_files" / f"{name}.dcm")
    file.RescaleSlope, file.RescaleIntercept = 1, 0
    file.save_as(path := tmp_path / "slice.dcm")
    np.testing.assert_array_equal(decompressed(file), sitk.GetArrayFromImage(sitk.ReadImage(path))[0])


def compressed_slice(path, values, codec):
    sitk.WriteImage(sitk.GetImageFromArray(values), path, codec != "RLE", compressor=codec.replace("RLE", ""))
    file = pydicom.dcmread(path)
    if codec == "RLE":
        file.compress(uid.RLELossless)
    return file


@pytest.mark.parametrize("codec", ["JPEG", "JPEG2000", "RLE"])
def test_signed_pixels_survive_compression_and_a_short_or_missing_frame_is_an_error(codec, tmp_path):
    values = np.random.default_rng(0).integers(-(2**15), 2**15, (32, 48), np.int16)
    file = compressed_slice(tmp_path / "slice.dcm", values, codec)
    np.testing.assert_array_equal(decompressed(file), values)
    file.NumberOfFrames = 2
    with pytest.raises(ValueError, match="missing"):
        decompressed(file)
    file.NumberOfFrames = 1
    file.PixelData = encaps.encapsulate([encaps.get_frame(file.PixelData, 0)[:-200]])
    with pytest.raises(RuntimeError, match="Unable to decode"):
        decompressed(file)


def test_runs_that_overshoot_their_frame_are_an_error(tmp_path):
    file = compressed_slice(tmp_path / "slice.dcm", np.zeros((32, 48), np.int16), "RLE")
    file.PixelData = encaps.encapsulate([encaps.get_frame(file.PixelData, 0) + b"\x81\x07"])
    with pytest.raises(RuntimeError, match="Unable to decode"):
        decompressed(file)


def test_a_series_is_read_as_simpleitk_reads_it(tmp_path):
    folder = series(tmp_path, direction=OBLIQUE, RescaleSlope=lambda z: SLOPES[z], RescaleIntercept=-1024)
    theirs = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)), sitk.sitkFloat32)
    assert read(folder)[0].IsSameImageGeometryAs(theirs, 1e-5, 1e-5)
    assert_is(folder, sitk.GetArrayFromImage(theirs), OBLIQUE)


def test_neither_a_negative_gap_nor_falling_numbers_turn_a_series_over(tmp_path):
    assert_is(series(tmp_path, SpacingBetweenSlices=-2.5, InstanceNumber=lambda z: 12 - z))


def test_files_without_a_preamble_and_clutter_beside_them(tmp_path):
    for path in series(tmp_path).iterdir():
        file = pydicom.dcmread(path)
        file.preamble, file.file_meta = None, pydicom.FileMetaDataset()
        pydicom.dcmwrite(path, file, implicit_vr=True, little_endian=True)
    (tmp_path / "README.txt").write_text("Open with any viewer")
    (tmp_path / "empty").touch()
    (tmp_path / "viewer").mkdir()
    shutil.copy(Path(pydicom.__file__).parent / "data/test_files/dicomdirtests/DICOMDIR", tmp_path)
    assert_is(tmp_path)


@pytest.mark.parametrize("gap", [0.625, 1.25, 0.33])
def test_positions_with_one_decimal_are_even(gap, tmp_path):
    positions = along(gap * np.arange(12)).round(1)
    assert_is(series(tmp_path / "a", positions=positions, SliceThickness=gap), spacing=(0.7, 0.9, gap), within=0.05)
    scan, notes = read(series(tmp_path / "b", positions=positions))
    assert not notes and np.array_equal(sitk.GetArrayFromImage(scan), VOXELS)
    assert scan.GetSpacing()[2] == pytest.approx(gap, abs=0.005)


@pytest.mark.parametrize("write", [series, enhanced])
@pytest.mark.parametrize(
    ("tilt", "heights", "note"), [(20, EVEN, "tilted by 20.0°"), (0, HEAD, "2.5 to 5 mm apart"), (-15, HEAD, "tilted")]
)
def test_a_tilt_and_uneven_slices_are_resampled_to_the_right_places(write, tilt, heights, note, tmp_path):
    """The values are linear in the patient's coordinates, which interpolation keeps."""
    direction, (y, x) = turn(tilt, 0), np.indices((40, 8))
    plane = 0.7 * x[..., None] * direction[:, 0] + 0.9 * y[..., None] * direction[:, 1]
    voxels = (along(heights)[:, None, None] + plane - ORIGIN) @ GRADIENT
    scan, notes = read(write(tmp_path / "ct", voxels=voxels, positions=along(heights), direction=direction))
    values, at = sitk.GetArrayFromImage(scan), places(scan) - ORIGIN
    row = at[..., 1] / np.cos(np.radians(tilt)) / 0.9
    inside = (row > -1e-6) & (row < 39 + 1e-6)
    np.testing.assert_allclose(values[inside], (at @ GRADIENT)[inside], atol=0.51)
    np.testing.assert_allclose(scan.GetDirection(), direction.ravel(), atol=1e-6)
    assert note in notes and (inside.sum(1) >= 39).all() and len(values) == heights[-1] // 2.5 + 1


def test_labels_are_not_interpolated(tmp_path):
    folder = series(tmp_path, 7 * (VOXELS > 0), along(HEAD), turn(20, 0))
    assert set(np.unique(sitk.GetArrayFromImage(read(folder, labels=True)[0]))) == {0, 7}


@pytest.mark.parametrize("write", [series, enhanced])
@pytest.mark.parametrize("lost", [[1], [5], [10], [4, 5], [4, 6]])
@pytest.mark.parametrize("gap", [2.5, 0.625])
def test_a_missing_slice_is_not_taken_for_uneven_spacing(write, lost, gap, tmp_path):
    positions = np.delete(along(gap * np.arange(12)).round(1), lost, 0)
    order = {"order": range(len(positions))} if write is enhanced else {}
    with pytest.raises(InputError, match="slice missing between"):
        read(write(tmp_path / "ct", positions=positions, **order))


def test_instance_numbers_show_that_every_other_slice_is_missing(tmp_path):
    kept = [0, 1, 2, 3, 5, 7, 9, 11]
    with pytest.raises(InputError, match="slice missing between 107.5 and 112.5"):
        read(series(tmp_path, positions=along(EVEN[kept]), InstanceNumber=lambda z: kept[z]))


@pytest.mark.parametrize("other", [{"SeriesInstanceUID": "2.25.2"}, {"AcquisitionNumber": 2}])
def test_two_series_or_phases_are_listed_and_any_file_chooses_one(other, tmp_path):
    series(tmp_path, SeriesDescription="arterial\n", SeriesNumber=4)
    series(tmp_path, -VOXELS, name="b", **other)
    with pytest.raises(InputError, match=r"2 DICOM series.*a0 \(series 4, CT, 'arterial\\n', 12 slices\); b0 \(CT"):
        read(tmp_path)
    assert_is(tmp_path / "a0")
    assert_is(tmp_path / "b21", -VOXELS)


def test_a_localiser_is_left_out(tmp_path):
    series(tmp_path, positions=[ORIGIN], direction=turn(90, 0), name="plan")
    assert_is(series(tmp_path), note="localiser")


def cut(path, length):
    path.write_bytes(path.read_bytes()[:length])
    return path.parent


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda at: enhanced(at / "ct", [*range(12), *range(12)]), "two slices at 100 mm"),
        (lambda at: series(series(at), name="copy"), "two slices at"),
        (lambda at: enhanced(at / "ct", PerFrameFunctionalGroupsSequence=[pydicom.Dataset()]), "frame is missing"),
        (lambda at: series(at, positions=along(EVEN) + 3 * np.eye(12, 3) * [1, 1, 0]), "shifted against each other"),
        (lambda at: series(at, ImagePositionPatient=None), "no position"),
        (lambda at: series(at, ImageOrientationPatient=[0] * 6), "span no volume"),
        (lambda at: series(at, positions=[ORIGIN]), "single slice"),
        (lambda at: dicom_file(at / "ct", VOXELS[0], uid.CTImageStorage), "single slice"),
        (lambda at: cut(series(at) / "a77", -10), "a77 is cut short"),
        (lambda at: cut(series(at) / "a77", 400), "a77 is cut short"),
        (lambda at: cut(series(at) / "a77", 140), "a77 is cut short"),
        (lambda at: cut(series(at) / "a77", 0), "a77 is named as a slice of the series, but is empty"),
        (lambda at: cut(series(at) / "a0", 100) / "a7", "a0 is named as a slice"),
        (lambda at: series(series(at), VOXELS[:, :1], along([30]), name="last"), "last0 is a slice .* another size"),
        (lambda at: series(at, PixelSpacing=None), "no pixel spacing"),
        (lambda at: at, "no DICOM slices"),
    ],
)
def test_what_is_no_volume_is_refused(make, cause, tmp_path):
    with pytest.raises(InputError, match=cause) as refusal:
        read(make(tmp_path))
    assert tmp_path.name not in str(refusal.value)
