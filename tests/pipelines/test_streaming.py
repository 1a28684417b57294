"""Real runs: what is run again, where, and in how much memory, changes no bit of the result."""

import pickle

import numpy as np
import pytest
import torch

from onnx_ops import load_model
from tests.onnx_ops.sketch import Sketch
from tests.pipelines.frameworks import ONE, save_bundle, save_nnunet, segmenter_of, write_scan
from unet_star import Deployment, Options, Preprocessing
from unet_star.execution import device
from unet_star.files.pipelines import matrices
from unet_star.files.pipelines.reading import read_pipeline
from unet_star.study.segmenter import slabs, stack, way_back, window_networks

pytest.importorskip("nnunetv2")
pytest.importorskip("monai")
SHAPE, SPOT = (11, 17, 60), np.s_[4:6, 7:9, 2:4]


def onnx_model():
    sketch = Sketch(1, 1, *"zyx")
    sketch.conv(sketch.Relu(sketch.conv("x", 1, 3)), 3, 3)
    return load_model(sketch.model().proto)


def opened(kind, folder, options=ONE):
    scan = write_scan(folder / "scan.nii.gz", SHAPE)
    if kind == "nnunet":
        return segmenter_of(save_nnunet(folder / "model", folds=(0, 1), mirror=(2,)), scan, options)
    if kind == "bundle":
        return segmenter_of(save_bundle(folder / "model", out_channels=3), scan, options)
    steps = Preprocessing(spacing=(2, 2, 2), back="scores") if kind == "recipe" else Preprocessing(axes="stored")
    return segmenter_of(onnx_model(), scan, options, preprocessing=steps, deployment=Deployment(window=(8, 8, 8)))


def margins(segmentation):
    return segmentation.margins(np.zeros(SHAPE, np.uint8))


@pytest.fixture
def inferences(monkeypatch):
    counted = []
    for kind in window_networks.TorchNetwork, window_networks.BoxNetwork:

        def run(self, images, *more, original=kind.run):
            counted.extend([None] * len(images))
            return original(self, images, *more)

        monkeypatch.setattr(kind, "run", run)
    return counted


@pytest.mark.parametrize("kind", ["nnunet", "bundle", "recipe", "windows"])
def test_only_touched_and_needed_windows_run_again(kind, inferences, tmp_path):
    segmenter = opened(kind, tmp_path)
    image, wanted = segmenter.subject.image.copy(), np.zeros(SHAPE, bool)
    image[:, *SPOT] = np.random.default_rng(1).normal(40, 30, (2, 2, 2))
    wanted[5:7, :3, 20:24] = True
    planned = [segmenter.cost(), segmenter.cost(SPOT), segmenter.cost(None, wanted)]
    inferences.clear()
    whole = margins(segmenter.run(image))
    assert len(inferences) == planned[0].inferences
    inferences.clear()
    assert np.array_equal(margins(segmenter.run(image, None, wanted))[wanted], whole[wanted])
    assert len(inferences) == planned[2].inferences < planned[0].inferences / 2
    assert not np.array_equal(margins(segmenter.clean()), whole)
    inferences.clear()
    assert np.array_equal(margins(segmenter.run(image)), whole)
    assert 0 < len(inferences) <= planned[1].inferences < planned[0].inferences / 2
    assert np.array_equal(margins(pickle.loads(pickle.dumps(segmenter)).run(image)), whole)


@pytest.mark.parametrize("kind", ["nnunet", "bundle", "windows"])
def test_cores_and_files_change_nothing(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(slabs, "SLAB", 1600)
    monkeypatch.setattr(way_back, "SLAB", 5000)
    (tmp_path / "other").mkdir()
    segmenter = opened(kind, tmp_path)
    usual = margins(segmenter.run(segmenter.subject.image))
    monkeypatch.setattr(stack, "MOST_IN_MEMORY", 0)
    segmenter = opened(kind, tmp_path / "other", Options(workers=3))
    assert np.array_equal(margins(segmenter.run(segmenter.subject.image)), usual)
    monkeypatch.setattr(window_networks, "SLABBED_VOXELS", 1)
    segmenter.clean()
    assert np.array_equal(margins(segmenter.run(segmenter.subject.image)), usual)


@pytest.mark.parametrize("slab", [300, 2**21])
@pytest.mark.parametrize("kind", ["plain", "residual", "monai", "dynunet"])
def test_a_network_in_slabs_is_the_network(kind, slab, tmp_path, monkeypatch):
    from monai.networks.nets import DynUNet

    monkeypatch.setattr(slabs, "SLAB", slab)
    if kind == "dynunet":
        strides = [1, [1, 2, 2], 2]
        network = DynUNet(3, 1, 2, [[1, 3, 3], 3, 3], strides, strides[1:], [4, 10, 12], res_block=True)
        network.eval().requires_grad_(False)
    else:
        folder = save_bundle(tmp_path, num_res_units=2) if kind == "monai" else None
        (network,) = read_pipeline(folder or save_nnunet(tmp_path / "model", residual=kind == "residual")).networks
    image = torch.randn(2, 1, 10, 8, 12, generator=torch.Generator().manual_seed(0)) + 3
    fast = slabs.in_slabs(network)
    assert (fast is not network) == torch.backends.mkldnn.is_available()
    torch.testing.assert_close(fast(image.clone()), network(image), atol=1e-4, rtol=1e-4)


def test_sparse_resampling_is_the_product_of_its_matrices(monkeypatch):
    monkeypatch.setattr(matrices.slabs, "__defaults__", (100,))
    values = np.random.default_rng(0).normal(size=(2, 9, 10, 11))
    for steps in (
        [matrices.zoomed(9, 14, 3), matrices.zoomed(10, 4, 1), matrices.run(11, -2, 9)],
        [matrices.run(9, 2, 5)[::-1], matrices.run(10, 1, 8), matrices.zoomed(11, 20, 0)],
        [matrices.run(9, -9, 20), np.eye(10), np.eye(11)],
    ):
        expected = np.einsum("az,by,dx,czyx->cabd", *steps, values, optimize=True)
        np.testing.assert_allclose(matrices.applied(steps, values), expected, atol=1e-6)


def test_cuda_runs_whole_batches_of_one_size(tmp_path, monkeypatch):
    """With a stand-in for the card: tensors stay where they are."""
    (tmp_path / "card").mkdir()
    usual = opened("bundle", tmp_path).clean().labels()
    batches = []
    monkeypatch.setattr(device, "started_card", lambda: "a stand-in")
    monkeypatch.setattr(torch.nn.Module, "to", lambda self, place: self)
    monkeypatch.setattr(torch.Tensor, "to", _recording(batches))
    segmenter = opened("bundle", tmp_path / "card", Options(workers=1, device="cuda"))
    assert (segmenter.clean().labels() != usual).mean() < 1e-3 and segmenter.device == "cuda"
    assert set(batches) == {window_networks.LARGEST_GPU_BATCH} and len(batches) < segmenter.cost().windows / 8


def _recording(batches, original=torch.Tensor.to):
    def to(self, *place, **more):
        if place != ("cuda",):
            return original(self, *place, **more)
        batches.append(len(self))
        return self

    return to
