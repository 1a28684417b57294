import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper


@pytest.fixture
def model_file(tmp_path):
    """Writes a model from ONNX's text format; keywords are its weights."""

    def write(text, name="model.onnx", opset=13, dtype=np.float32, **weights):
        proto = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> net {text}')
        for key, value in weights.items():
            array = np.asarray(value)
            proto.graph.initializer.append(
                numpy_helper.from_array(array.astype(np.int64 if array.dtype.kind == "i" else dtype), key)
            )
        onnx.save(proto, tmp_path / name)
        return tmp_path / name

    return write


@pytest.fixture
def property_file(tmp_path):
    def write(*formulas, inputs=2, outputs=2, name="property.vnnlib"):
        names = [f"X_{i}" for i in range(inputs)] + [f"Y_{i}" for i in range(outputs)]
        lines = [f"(declare-const {name} Real)" for name in names] + [f"(assert {formula})" for formula in formulas]
        (tmp_path / name).write_text("\n".join(lines))
        return tmp_path / name

    return write


@pytest.fixture
def linear(model_file):
    """Y_0 = X_0 + 2 X_1 and Y_1 = X_0 - X_1."""
    return model_file("(float[1,2] x) => (float[1,2] y) {y = MatMul(x, w)}", "linear.onnx", w=[[1.0, 1], [2, -1]])
