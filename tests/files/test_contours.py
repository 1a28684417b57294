"""RTSTRUCT, DICOM SEG and .seg.nrrd against highdicom and scikit-image."""

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid
from pydicom.sr.codedict import codes
from skimage import draw, measure

from tests.files.scan_files import EVEN, OBLIQUE, ORIGIN, SPACING, SQUARE, along, dataset, enhanced, nifti, series, turn
from unet_star.errors import InputError
from unet_star.files.scans.contours.polygons import filled
from unet_star.files.scans.contours.structures import parse_mask_map
from unet_star.files.scans.export import write_colour_tables, write_dicom_seg
from unet_star.files.scans.folders import scans_in
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.region import read_region
from unet_star.files.scans.subject import read_subject

SHAPE = (12, 15, 13)  # a frame of bits does not end with a byte
STORED = Preprocessing(axes="stored")
STUDY = {"StudyInstanceUID": "2.25.7", "FrameOfReferenceUID": "2.25.8"}
PATIENT = dict.fromkeys(["PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"], "")
PATIENT |= dict.fromkeys(["StudyID", "StudyDate", "StudyTime"], "")
ORGAN, LESION = np.zeros((2, *SHAPE), bool)
ORGAN[[2, 3, 4, 9], 2:11, 1:9] = True
ORGAN[3, 4:8, 3:6] = False
LESION[4, 5:7, 4:8] = LESION[11, 12:14, 9:12] = True
BOTH = np.where(LESION, 2, ORGAN).astype(np.uint8)
GEOMETRIES = {
    "oblique": {"direction": OBLIQUE},
    "tilted": {"direction": turn(20, 0), "positions": along(EVEN)},
    "uneven": {"positions": along(np.where(EVEN > 15, 2 * EVEN - 15, EVEN))},
}


def ct(folder, **settings):
    return series(folder / "ct", np.zeros(SHAPE), SliceThickness=2.5, **STUDY | PATIENT | settings)


def slices(folder):
    return [pydicom.dcmread(folder / f"a{7 * z % 101}") for z in range(SHAPE[0])]


def seg(path, images, pixels, names, kind="BINARY", **settings):
    described = [
        highdicom.seg.SegmentDescription(number, name, codes.SCT.Tissue, codes.SCT.Tissue, "MANUAL")
        for number, name in enumerate(names, 1)
    ]
    uids = highdicom.UID(), 1, highdicom.UID(), 1
    highdicom.seg.Segmentation(images, pixels, kind, described, *uids, "a", "b", "1", "2", **settings).save_as(path)
    return path


def rtstruct(path, images, structures, frame="2.25.8", rise=0.0):
    """Contours by marching squares, which run between the voxels."""
    rois = []
    for number, voxels in enumerate(structures.values(), 5):
        contours = []
        for image, plane in zip(images, voxels, strict=True):
            to_patient = highdicom.spatial.ImageToReferenceTransformer.for_image(image)
            for line in measure.find_contours(plane, 0.5):
                points = to_patient(line[:-1, ::-1] + 0.5) + [0, 0, rise]
                source = [dataset(ReferencedSOPInstanceUID=image.SOPInstanceUID)]
                data = {"ContourData": points.ravel().round(3), "ContourImageSequence": source}
                contours.append(dataset(ContourGeometricType="CLOSED_PLANAR", **data))
        rois.append(dataset(ReferencedROINumber=number, ContourSequence=contours))
    described = [
        dataset(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=frame)
        for number, name in enumerate(structures, 5)
    ]
    file = dataset(SOPClassUID=uid.RTStructureSetStorage, SOPInstanceUID="2.25.9", Modality="RTSTRUCT")
    file.StructureSetROISequence, file.ROIContourSequence = described, rois
    file.save_as(path, enforce_file_format=True, implicit_vr=True)
    return path


def slicer(path, layers, segments, start=(0, 0, 0)):
    image = sitk.GetImageFromArray(np.stack(layers, -1).astype(np.uint8), isVector=True)
    image.SetSpacing(SPACING)
    image.SetOrigin(ORIGIN)
    image = image[start[0] :, start[1] :, start[2] :]
    for index, (name, layer, value) in enumerate(segments):
        for key, text in {"ID": index, "Name": name, "Layer": layer, "LabelValue": value}.items():
            image.SetMetaData(f"Segment{index}_{key}", str(text))
    sitk.WriteImage(image, path)
    return path


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP", "RTSTRUCT"])
def test_dicom_masks_lie_on_their_series_by_name(kind, geometry, tmp_path):
    scan = ct(tmp_path, **GEOMETRIES[geometry])
    layers, names = np.stack([LESION, ORGAN], -1), ["Tumour", "Kidney_L"]
    if kind == "RTSTRUCT":
        rtstruct(scan / "mask.dcm", slices(scan), {"BODY": ORGAN | LESION, "Tumour": LESION, "Kidney_L": ORGAN})
    else:
        pixels = {"BINARY": layers, "FRACTIONAL": 0.45 + 0.1 * layers, "LABELMAP": np.uint8([0, 2, 1])[BOTH]}[kind]
        seg(scan / "mask.dcm", slices(scan), pixels, names, kind)
    for mask in scan / "mask.dcm", scan:
        subject = read_subject(scan, STORED, mask, names=["left kidney", "tumour"])
        np.testing.assert_array_equal(subject.truth, BOTH)
    assert subject.structures == {1: "Kidney_L", 2: "Tumour"}
    region = read_region(scan / "mask.dcm", SHAPE, subject.placement, subject.underlay, ["tumour"])
    np.testing.assert_array_equal(region, LESION)


@pytest.mark.parametrize("write", [seg, rtstruct])
def test_a_dicom_mask_lies_on_the_series_converted_with_other_axes(write, tmp_path):
    images = slices(ct(tmp_path))
    mask = write(tmp_path / "m.dcm", images, *([{"a": ORGAN}] if write is rtstruct else [ORGAN, ["a"]]))
    converted = sitk.DICOMOrient(sitk.ReadImage(nifti(tmp_path / "a.nii", np.zeros(SHAPE, np.int16))), "IRA")
    np.testing.assert_array_equal(read_subject(converted, Preprocessing(axes="SPL"), mask).truth, ORGAN)


def test_a_mask_of_thicker_slices_fills_them(tmp_path):
    images = slices(ct(tmp_path, SpacingBetweenSlices=2.5))
    thin = sitk.Image([13, 15, 24], sitk.sitkInt16)
    thin.SetSpacing((0.7, 0.9, 1.25))
    thin.SetOrigin(ORIGIN - [0, 0, 0.625])
    for mask in seg(tmp_path / "s", images, ORGAN, ["a"]), rtstruct(tmp_path / "r", images, {"a": ORGAN}):
        np.testing.assert_array_equal(read_subject(thin, STORED, mask).truth, ORGAN.repeat(2, 0))
    thin.SetOrigin(ORIGIN)
    with pytest.raises(InputError, match="no nearer than 2 slices"):
        read_subject(thin, STORED, tmp_path / "r")


@pytest.mark.parametrize("whole_numbers", [False, True])
def test_a_polygon_has_the_pixels_that_scikit_image_gives_it(whole_numbers):
    random = np.random.default_rng(0)
    for _ in range(60):
        contour = random.uniform(-3, 23, (random.integers(3, 12), 2))
        contour = contour.round() if whole_numbers else contour
        expected = measure.grid_points_in_poly((20, 17), contour, binarize=False) > 0
        for start, end in zip(contour, np.roll(contour, 1, 0), strict=True) if whole_numbers else ():
            steps = np.gcd(*(end - start).astype(int))  # scikit-image misses an edge that another one doubles
            for y, x in np.linspace(start, end, steps + 1).round().astype(int):
                expected[y : y + 1, x : x + 1] |= min(y, x) >= 0
        np.testing.assert_array_equal(filled([contour], (20, 17), False), expected)


def test_holes_islands_overlaps_and_copies():
    def square(low, high):
        return np.array([(low, low), (low, high), (high, high), (high, low)]) - 0.5

    outer, hole, island, beside = squares = [square(1, 13), square(3, 10), square(5, 7), square(11, 16)]
    a, b, c, d = (draw.polygon2mask((18, 18), one) for one in squares)
    np.testing.assert_array_equal(filled([island, outer, hole, beside, outer], (18, 18), False), (a ^ b ^ c) | d)
    np.testing.assert_array_equal(filled(squares, (18, 18), True), a ^ b ^ c ^ d)
    keyhole = np.concatenate([outer, outer[:1], hole[[0, 3, 2, 1, 0]]]) + [0.1, 0.25]
    np.testing.assert_array_equal(filled([keyhole], (18, 18), False), a ^ b)


def test_slicer_segments_in_layers_or_cropped(tmp_path):
    scan = nifti(tmp_path / "a.nii", np.zeros(SHAPE, np.int16))
    layers = slicer(tmp_path / "a.seg.nrrd", [LESION, ORGAN], [("organ", 1, 1), ("lesion", 0, 1)], (1, 2, 2))
    shared = slicer(tmp_path / "b.seg.nrrd", [3 * BOTH], [("lesion", 0, 6), ("organ", 0, 3)])
    for mask in layers, sitk.ReadImage(layers), shared:
        np.testing.assert_array_equal(read_subject(scan, STORED, mask, names=["organ", "lesion"]).truth, BOTH)
    np.testing.assert_array_equal(read_subject(scan, STORED, layers).truth, BOTH)
    np.testing.assert_array_equal(read_subject(scan, STORED, shared).truth, 3 * BOTH)
    shared.write_bytes(shared.read_bytes().replace(b"Name:=organ", b"Name:=K\xf6rper\nGr\xf6sse:=1"))
    assert read_subject(scan, STORED, shared).structures == {3: "K?rper", 6: "lesion"}


def test_a_map_joins_renames_and_leaves_out(tmp_path):
    scan = ct(tmp_path)
    mask = rtstruct(tmp_path / "r.dcm", slices(scan), {"Niere": ORGAN, "GTV 1": LESION, "BODY": ORGAN})
    for text, expected in ("Niere=kidney, gtv_1=2", BOTH), ("Niere=kidney,GTV 1=kidney", BOTH > 0):
        subject = read_subject(scan, STORED, mask, names=["kidney", "tumour"], mask_map=parse_mask_map(text))
        np.testing.assert_array_equal(subject.truth, expected)
    assert subject.structures == {1: "Niere + GTV 1"} and "'BODY'" in subject.notes[0]
    np.testing.assert_array_equal(read_subject(BOTH, mask=BOTH, mask_map={"2": 1}).truth, LESION)


@pytest.mark.parametrize(
    ("drawn", "asked", "cause"),
    [
        ({}, {}, "'kidney', 'tumor', and the model no names; .* --mask-map kidney=1"),
        ({}, {"names": ["kidney", "tumour"]}, "--mask-map tumor=tumour"),
        ({}, {"mask_map": {"liver": 1}}, "no structure named 'liver'; it has 'kidney', 'tumor'"),
        ({}, {"mask_map": {"kidney": "liver"}, "names": ["organ"]}, "no structure of the model"),
        ({"frame": "2.25.99"}, {"names": ["kidney"]}, "another patient"),
        ({"rise": 10}, {"names": ["kidney"]}, "reaches beyond the scan with 1 of its 5 contours"),
        ({"rise": 500}, {"names": ["kidney"]}, "wholly outside"),
    ],
)
def test_a_mask_that_does_not_fit_gets_its_cause(drawn, asked, cause, tmp_path):
    scan = ct(tmp_path)
    mask = rtstruct(tmp_path / "r.dcm", slices(scan), {"kidney": ORGAN, "tumor": LESION}, **drawn)
    with pytest.raises(InputError, match=cause):
        read_subject(scan, STORED, mask, **asked)


def test_a_seg_is_no_scan_and_of_one_patient(tmp_path):
    mask = seg(tmp_path / "s.dcm", slices(ct(tmp_path)), ORGAN, ["a"])
    assert scans_in(tmp_path) == [tmp_path / "ct"] and scans_in(tmp_path, masks=True) == [tmp_path / "ct", mask]
    with pytest.raises(InputError, match="segmentation, not a scan"):
        read_subject(mask)
    with pytest.raises(InputError, match="another patient"):
        read_subject(ct(tmp_path, FrameOfReferenceUID="2.25.99"), mask=mask)
    mask.write_bytes(mask.read_bytes()[:-9])
    with pytest.raises(InputError, match="cut short"):
        read_subject(ct(tmp_path), mask=mask)


@pytest.mark.parametrize("is_enhanced", [False, True])
def test_highdicom_finds_a_written_seg_on_the_right_slices(is_enhanced, tmp_path):
    order = np.random.default_rng(0).permutation(12)
    if is_enhanced:
        file = pydicom.dcmread(scan := enhanced(tmp_path / "ct.dcm", order, np.zeros(SHAPE), **STUDY))
        file.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SliceThickness = 2.5
        file.save_as(scan)
    else:
        scan = series(tmp_path / "ct", np.zeros(SHAPE), direction=SQUARE, SliceThickness=2.5, **STUDY)
    subject = read_subject(scan, Preprocessing(axes="RIA"), nifti(tmp_path / "m.nii", BOTH))
    write_dicom_seg(subject.truth, ["robust", "größer", "unknown", "none"], subject, tmp_path / "out.dcm")
    written = highdicom.seg.segread(tmp_path / "out.dcm")
    settings = {"combine_segments": True, "assert_missing_frames_are_empty": True}
    if is_enhanced:
        found = written.get_pixels_by_source_frame(file.SOPInstanceUID, list(np.argsort(order) + 1), **settings)
    else:
        found = written.get_pixels_by_source_instance([one.SOPInstanceUID for one in slices(scan)], **settings)
    np.testing.assert_array_equal(found, BOTH)
    assert read_subject(scan, mask=tmp_path / "out.dcm").structures == {1: "größer", 2: "unknown", 3: "none"}


def test_colour_tables_keep_a_name_in_one_field(tmp_path):
    slicers, snaps = write_colour_tables(["robust", 'left "a"\nkidney'], tmp_path / "a", [(0, 0, 0), (1, 2, 3)])
    assert slicers.read_text("utf-8").splitlines()[1:] == ["0 robust 0 0 0 0", "1 left_a_kidney 1 2 3 255"]
    assert snaps.read_text("utf-8").splitlines()[2:] == ['1 1 2 3 1 1 1 "left a kidney"']
