from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

import unet_star
from unet_star import Preprocessing
from unet_star.files.scans.subject import read_subject

BEAM = "beam-hardening low=0 high=20"
WINDOW = Preprocessing(clip=(-200, 820), scale=(0, 255), hounsfield=False)  # 4 HU to a grey level
PATIENT = "Testpatient^Private"
RECIPE = Path(__file__).parents[2] / "examples" / "kidney32.toml"


@pytest.fixture
def scan(grey):
    scan = sitk.GetImageFromArray(grey.astype(np.int16) * 4 - 200)
    scan.SetSpacing((0.7, 0.9, 2.5))
    scan.SetOrigin((-30, 12, 100))
    scan.SetDirection(np.diag([-1.0, -1.0, 1.0]).ravel())
    return scan


def save(scan, path):
    scan.SetMetaData("descrip", PATIENT)
    sitk.WriteImage(scan, path)
    return path


def save_dicom(scan, folder, series=1, shear=0.0):
    folder.mkdir(exist_ok=True)
    writer, direction = sitk.ImageFileWriter(), np.reshape(scan.GetDirection(), (3, 3))
    writer.KeepOriginalImageUIDOn()
    for z in range(scan.GetDepth()):
        plane = scan[:, :, z]
        tags = {
            "0008|0060": "CT",
            "0010|0010": PATIENT,
            "0020|000e": f"1.2.3.{series}",
            "0020|0032": "\\".join(
                f"{at:.4f}" for at in scan.TransformContinuousIndexToPhysicalPoint((0, shear * z, z))
            ),
            "0020|0037": "\\".join(map(str, direction.T[:2].ravel())),
        }
        for tag, value in tags.items():
            plane.SetMetaData(tag, value)
        writer.SetFileName(str(folder / f"{series}-{5 * z % 7}.dcm"))  # the names say nothing of the order
        writer.Execute(plane)
    return folder


def at_the_places_of(scan, path):
    return sitk.GetArrayFromImage(sitk.Resample(sitk.ReadImage(path), scan, interpolator=sitk.sitkNearestNeighbor))


@pytest.mark.parametrize("steps", [WINDOW, replace(WINDOW, average=3, spacing=(2, 1.8, 1), size=(9, 3, 6))])
def test_every_format_and_axis_order_gives_the_same_verdicts_in_the_patient(model, scan, steps, tmp_path):
    stored = {"a.nii.gz": "RAS", "b.nrrd": "LPS", "c.mha": "SLA", "d.nii": "RPI", "dicom": "LPS"}
    maps = []
    for name, axes in stored.items():
        turned, out = sitk.DICOMOrient(scan, axes), tmp_path / f"out-{name}"
        path = (save_dicom if name == "dicom" else save)(turned, tmp_path / name)
        unet_star.analyze(model, path, "beam-hardening low=0 high=40", out, preprocessing=steps)
        unet_star.report(out)
        written = sitk.ReadImage(out / "verdicts.nii.gz")
        assert written.GetSize() == turned.GetSize() and written.IsCongruentImageGeometry(turned, 1e-4, 1e-4)
        assert PATIENT not in map(written.GetMetaData, written.GetMetaDataKeys())
        assert not any(PATIENT.encode() in file.read_bytes() for file in out.iterdir())
        maps.append(at_the_places_of(scan, out / "verdicts.nii.gz"))
    assert maps[0].any() and all(np.array_equal(maps[0], other) for other in maps)


def test_a_scan_gives_the_verdicts_of_its_array_and_a_witness_in_its_units(model, scan, grey, segment, tmp_path):
    path, out = save(sitk.DICOMOrient(scan, "LIP"), tmp_path / "ct.nii"), tmp_path / "out"
    mask = save(sitk.DICOMOrient(scan > 300, "LPS"), tmp_path / "mask.nrrd")
    result = unet_star.analyze(model, path, BEAM, out, preprocessing=WINDOW, mask=mask)
    expected = unet_star.analyze(model, grey, BEAM, mask=grey > 125)
    np.testing.assert_array_equal(at_the_places_of(scan, out / "verdicts.nii.gz"), expected.verdicts)
    assert result.report["dice_with_mask"] == expected.report["dice_with_mask"]
    assert result.report["volume"]["clean_ml"] == pytest.approx(segment(grey).sum() * 0.7 * 0.9 * 2.5 / 1000)
    witness = unet_star.witness(out, out=tmp_path / "w.nrrd")
    np.testing.assert_allclose(at_the_places_of(scan, tmp_path / "w.nrrd"), 4 * witness[0] - 200, atol=1e-3)


def test_the_window_is_verified_with_perturbations_in_hounsfield_units(model, scan, segment, cup, tmp_path):
    steps, raw = Preprocessing(clip=(100, 400), scale=(0, 255), hounsfield=True), sitk.GetArrayFromImage(scan)
    text, out = "beam-hardening low=0 high=300", tmp_path / "out"
    result = unet_star.analyze(model, save(scan, tmp_path / "ct.nii"), text, out, preprocessing=steps)

    def flips(start):
        labels = [segment((np.clip(start - t * cup, 100, 400) - 100) * 0.85) for t in np.linspace(0, 300, 601)]
        return np.any(labels != labels[0], axis=0)

    assert (flips(raw) != flips(raw.clip(100, 400))).any()
    np.testing.assert_array_equal(result.verdicts, 2 * flips(raw))
    assert not unet_star.replay(out)[0].contradictions


def test_hounsfield_units_do_not_change_the_clean_input(scan, tmp_path):
    path, steps = save(scan, tmp_path / "ct.nii"), Preprocessing(clip=(100, 300), scale=(0, 1), spacing=(2, 0.5, 0.5))
    raw = read_subject(path, replace(steps, hounsfield=True)).image
    assert raw.max() > 300
    np.testing.assert_allclose(
        (raw.clip(100, 300) - 100) / 200, read_subject(path, replace(steps, hounsfield=False)).image, atol=1e-5
    )


def test_the_example_recipe_makes_the_kidney_volume(shared):
    kidney = shared / "kidney"
    subject = read_subject(
        kidney / "ct/case08_ct.nii.gz",
        Preprocessing.read(RECIPE),
        kidney / "masks/case08_kidney.nii.gz",
    )
    difference = np.abs(subject.image[0] - np.load(kidney / "volumes/hcc007_32.npy"))
    assert np.percentile(difference, 98) <= 0.5 and difference.max() < 3  # the stored volume is rounded


def test_a_tilted_scan_is_analysed_with_a_warning(run, model, scan, tmp_path):
    done = run(
        "analyze", model, save_dicom(scan, tmp_path / "ct", shear=1), "--perturb", BEAM, "--out", tmp_path / "out"
    )
    assert done.code == 0 and "the scan is tilted by 19.8°" in done.out
    assert sitk.ReadImage(tmp_path / "out" / "verdicts.nii.gz").GetSize() == (10, 13, 6)


def missing_slice(scan, folder):
    (save_dicom(scan, folder / "dicom") / "1-3.dcm").unlink()
    return folder / "dicom"


def cut_short(scan, path):
    path.write_bytes(save(scan, path).read_bytes()[:-40])
    return path


def with_nan(scan, path):
    scan = sitk.Cast(scan, sitk.sitkFloat32)
    scan[1, 2, 3] = np.nan
    return save(scan, path)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (missing_slice, "slice missing between 102.5 and 107.5 mm"),
        (lambda scan, at: save_dicom(scan, save_dicom(scan, at / "dicom"), series=2), "2 DICOM series"),
        (lambda scan, at: save_dicom(scan[:, :, :1], at / "dicom") / "1-0.dcm", "single slice"),
        (lambda scan, at: at, "no DICOM slices"),
        (lambda scan, at: save(sitk.JoinSeries(scan, scan), at / "a.nii"), "4D"),
        (lambda scan, at: cut_short(scan, at / "a.nii"), "cut short"),
        (lambda scan, at: cut_short(scan, at / "a.nii.gz"), "damaged"),
        (lambda scan, at: cut_short(scan, at / "a.mha"), "damaged"),
        (lambda scan, at: with_nan(scan, at / "a.nii.gz"), "NaN"),
        (lambda scan, at: with_nan(scan, at / "a.nrrd"), "NaN"),
    ],
)
def test_a_bad_scan_is_refused(run, model, scan, make, cause, tmp_path):
    run("analyze", model, make(scan, tmp_path), "--perturb", BEAM, "--out", tmp_path / "out").refused(cause)


def test_a_scan_of_the_wrong_size_is_told_what_to_give(run, scan, tmp_path):
    from unet_star.tasks.demo import MODEL

    refusal = run("analyze", MODEL, save(scan, tmp_path / "a.nii"), "--perturb", BEAM, "--out", tmp_path / "out")
    refusal.refused("--size")
    assert "32" in refusal.err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("format = 2", "format 2"),
        ("spaceing = [1, 1, 1]", "did you mean 'spacing'"),
        ("clip = [800, -200]", "low end first"),
        ('size = "32"', "3 numbers"),
        ('axes = "SIR"', "such as SAR"),
        ("scale = [0, 1]", "needs clip"),
        ("spacing = [1e-4, 1e-4, 1e-4]", "voxels"),
        ("", "states no preprocessing"),
        ("clip: 1", "not TOML"),
    ],
)
def test_bad_preprocessing_is_refused(run, model, scan, text, cause, tmp_path):
    (tmp_path / "steps.toml").write_text(text)
    options = "--preprocessing", tmp_path / "steps.toml", "--perturb", BEAM, "--out", tmp_path / "out"
    run("analyze", model, save(scan, tmp_path / "a.nii"), *options).refused(cause)
