"""Tiny models and images whose results are known, and ways to read a page."""

import numpy as np
import SimpleITK as sitk
from onnx import TensorProto, helper, numpy_helper

import unet_star

BEAM = "beam-hardening low=0 high=20"
GREY = np.random.default_rng(1).integers(40, 220, (6, 8, 10)).astype(np.uint8)
GRID = unet_star.Preprocessing(spacing=(2, 1, 1))
ONE = unet_star.Options(workers=1)
RED, BLUE, MAGENTA = (0xE8, 0x29, 0x0B), (0x1E, 0x9B, 0xFF), (0xD4, 0x14, 0xE8)


def nearest_level(levels, below=0):
    """A voxel's class is the level that is nearest to the value so many slices `below` it."""
    levels = np.array(levels, np.float32) / 100
    weights = np.zeros((len(levels), 1, 2 * below + 1, 1, 1), np.float32)
    weights[:, 0, 0, 0, 0] = 2 * levels / 100
    graph = helper.make_graph(
        [helper.make_node("Conv", ["image", "w", "b"], ["logits"], pads=[below, 0, 0] * 2)],
        "levels",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 1, *"zyx"])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, len(levels), *"zyx"])],
        [numpy_helper.from_array(weights, "w"), numpy_helper.from_array(-(levels**2), "b")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def eight_organs():
    """Cubes at the levels 100 to 800. The fifth lies closest to its neighbour's level, and the fourth next."""
    image = np.zeros((12, 20, 20), np.float32)
    for number, (z, y, x) in enumerate(np.ndindex(2, 2, 2), 1):
        nearness = {5: 44, 4: 38}.get(number, 30)
        image[1 + 6 * z : 5 + 6 * z, 2 + 10 * y : 8 + 10 * y, 2 + 10 * x : 8 + 10 * x] = 100 * number - nearness
    return image


def write_scan(path, voxels, spacing=(1, 1, 1), origin=(0, 0, 0), direction=(1, 1, 1)):
    scan = sitk.GetImageFromArray(voxels)
    scan.SetSpacing(spacing)
    scan.SetOrigin(origin)
    scan.SetDirection(np.diag(np.array(direction, float)).ravel())
    sitk.WriteImage(scan, path)
    return scan


def open_page(tab, folder):
    tab.goto((folder / "report.html").as_uri())
    if tab.locator("#viewer").count():
        tab.get_by_text("Voxel (z, y, x)").wait_for()


def shown(tab):
    """What the page says of its witness, once that is drawn."""
    tab.wait_for_selector("#witness[aria-busy=false]")
    return tab.inner_text("#shown")


def cursor(tab):
    return tuple(tab.evaluate("cursor"))


def column(tab, table, heading):
    headings = tab.locator(f"{table} th").all_text_contents()
    place = next(place for place, text in enumerate(headings, 1) if text.startswith(heading))
    return tab.locator(f"{table} tbody td:nth-child({place}):not([colspan])").all_inner_texts()


def pixels(canvas, box=(0, 0, 640, 640)):
    """How many of a canvas's pixels have each colour."""
    counts = canvas.evaluate(
        """(canvas, box) => {
          const counts = {};
          for (const rgba of new Uint32Array(canvas.getContext("2d").getImageData(...box).data.buffer))
            counts[rgba] = (counts[rgba] ?? 0) + 1;
          return counts;
        }""",
        list(box),
    )
    return {tuple(int(rgba).to_bytes(4, "little")[:3]): count for rgba, count in counts.items()}


def style(locator, name):
    return locator.evaluate("(element, name) => getComputedStyle(element)[name]", name)
