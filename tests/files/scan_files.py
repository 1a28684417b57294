"""Scans written with pydicom and nibabel, as scanners and converters write them."""

import nibabel
import numpy as np
import SimpleITK as sitk
from pydicom import Dataset, FileMetaDataset, uid

from unet_star.files.scans.formats import read_volume
from unet_star.files.scans.squaring import squared

VOXELS = 4 * np.random.default_rng(0).integers(-200, 200, (12, 6, 8)).astype(np.int16)  # z, y, x
SPACING, ORIGIN = (0.7, 0.9, 2.5), np.array([-30.0, 12, 100])  # x, y, z
EVEN = 2.5 * np.arange(12)


def turn(degrees, axis):
    i, j = (a for a in range(3) if a != axis)
    matrix, angle = np.eye(3), np.radians(degrees)
    matrix[[i, i, j, j], [i, j, i, j]] = np.cos(angle), -np.sin(angle), np.sin(angle), np.cos(angle)
    return matrix


SQUARE, OBLIQUE = np.eye(3), turn(11, 0) @ turn(7, 1) @ turn(4, 2)


def read(path, channels=None, labels=False):
    volume = squared(read_volume(path, channels), path.name, labels)
    return volume.as_itk(), " ".join(volume.notes)


def assert_is(path, voxels=VOXELS, direction=SQUARE, spacing=SPACING, note="", within=1e-5, **settings):
    scan, notes = read(path, **settings)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(scan), voxels)
    np.testing.assert_allclose(scan.GetSpacing(), spacing, rtol=1e-6)
    np.testing.assert_allclose(scan.GetOrigin(), ORIGIN, atol=within)
    np.testing.assert_allclose(scan.GetDirection(), direction.ravel(), atol=within)
    assert note in notes if note else not notes


def places(scan):
    """`[z, y, x, 3]`: where each voxel is in the patient."""
    grid = scan.GetSize(), scan.GetOrigin(), scan.GetSpacing(), scan.GetDirection()
    return sitk.GetArrayFromImage(sitk.PhysicalPointSource(sitk.sitkVectorFloat64, *grid))


def dataset(**values):
    made = Dataset()
    for name, value in values.items():
        setattr(made, name, [round(float(number), 8) for number in value] if isinstance(value, np.ndarray) else value)
    return made


def dicom_file(path, pixels, kind, **values):
    file = dataset(**{"SOPClassUID": kind, "Modality": "CT", "SeriesInstanceUID": "2.25.1"} | values)
    file.file_meta = FileMetaDataset()
    file.set_pixel_data(np.round(pixels).astype(np.int16), "MONOCHROME2", 16)
    path.parent.mkdir(exist_ok=True)
    file.save_as(path, enforce_file_format=True)
    return path


def along(heights, direction=SQUARE):
    return ORIGIN + np.outer(heights, direction[:, 2])


def series(folder, voxels=VOXELS, positions=None, direction=SQUARE, name="a", **values):
    """The names of its files say nothing of their order."""
    for z, position in enumerate(along(EVEN, direction) if positions is None else positions):
        place = {
            "PixelSpacing": [0.9, 0.7],
            "ImagePositionPatient": position,
            "ImageOrientationPatient": direction.T[:2].ravel(),
        }
        own = {key: value(z) if callable(value) else value for key, value in values.items()}
        stored = (voxels[z] - own.get("RescaleIntercept", 0)) / own.get("RescaleSlope", 1)
        dicom_file(folder / f"{name}{7 * z % 101}", stored, uid.CTImageStorage, **place | own)
    return folder


def enhanced(path, order=range(12), voxels=VOXELS, positions=None, direction=SQUARE, slopes=(1,) * 12, **values):
    positions = along(EVEN, direction) if positions is None else positions
    frames = [
        dataset(
            PlanePositionSequence=[dataset(ImagePositionPatient=positions[z])],
            PixelValueTransformationSequence=[dataset(RescaleSlope=slopes[z], RescaleIntercept=-4 * z)],
        )
        for z in order
    ]
    shared = dataset(
        PlaneOrientationSequence=[dataset(ImageOrientationPatient=direction.T[:2].ravel())],
        PixelMeasuresSequence=[dataset(PixelSpacing=[0.9, 0.7])],
    )
    groups = {"PerFrameFunctionalGroupsSequence": frames, "SharedFunctionalGroupsSequence": [shared]}
    stored = np.array([(voxels[z] + 4 * z) / slopes[z] for z in order])
    return dicom_file(path, stored, uid.EnhancedCTImageStorage, **groups | values)


def nifti(path, voxels=VOXELS, direction=SQUARE, kind=nibabel.Nifti1Image, unit=1, order="<", **fields):
    """With an sform alone. `fields` overwrite the header's as they are."""
    affine = np.eye(4)
    affine[:3] = np.diag([-1, -1, 1]) @ np.column_stack([direction * SPACING, ORIGIN]) * unit
    header = kind.header_class(endianness=order)
    header.set_data_shape(voxels.T.shape)
    header.set_data_dtype(voxels.dtype)
    header.set_sform(affine, 2)
    header["pixdim"][1:4], header["vox_offset"] = np.multiply(SPACING, unit), header.single_vox_offset
    for name, value in fields.items():
        header[name] = value
    with nibabel.openers.ImageOpener(path, "wb") as file:
        file.write(header.binaryblock + bytes(4) + voxels.astype(voxels.dtype.newbyteorder(order)).tobytes())
    return path
