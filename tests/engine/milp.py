"""An independent oracle: a big-M mixed-integer program, written from the ONNX weights."""

import numpy as np
import torch
from onnx import helper, numpy_helper
from scipy.optimize import Bounds, LinearConstraint, milp

from unet_star.search.outcomes import Verdict

CLOSE = 1e-4  # the solver's tolerances cannot call a smaller margin


class Program:
    """A tensor is `[1 + variables, channel, z, y, x]`: a constant, then a coefficient for each variable."""

    def __init__(self, proto, span):
        self.low, self.high, self.integer = [-1.0] * span.parameters, [1.0] * span.parameters, [0] * span.parameters
        self.rows = [] if span.matrix is None else list(np.c_[-span.limit, span.matrix])  # each is at most zero
        values = {one.name: numpy_helper.to_array(one).astype(np.float64) for one in proto.graph.initializer}
        values["x"] = np.concatenate([span.image[None], span.generators])
        for node in proto.graph.node:
            attributes = {one.name: helper.get_attribute_value(one) for one in node.attribute}
            values[node.output[0]] = self._node(node.op_type, attributes, *(values[name] for name in node.input))
        self.scores = self._widened(values[node.output[0]]).reshape(
            1 + len(self.low), values[node.output[0]].shape[1], -1
        )

    def _node(self, kind, attributes, x, other=None, bias=None):
        if kind == "Concat":
            return np.concatenate([self._widened(x), self._widened(other)], 1)
        if kind == "Add":
            return np.concatenate([x[:1] + other, x[1:]])
        if kind in ("Relu", "LeakyRelu"):
            leak, positive = attributes.get("alpha", 0), self._relu(x)
            return leak * self._widened(x) + (1 - leak) * positive
        convolve = {"Conv": torch.conv3d, "ConvTranspose": torch.conv_transpose3d}[kind]
        geometry = attributes.get("strides", 1), attributes.get("pads", [0] * 6)[:3]
        y = convolve(torch.tensor(x), torch.tensor(other), None, *geometry).numpy()
        y[0] += 0 if bias is None else bias[:, None, None, None]
        return y

    def _widened(self, x):
        return np.concatenate([x, np.zeros((1 + len(self.low) - len(x), *x.shape[1:]))])

    def _range(self, x):
        ends = x[1:].T * self.low, x[1:].T * self.high
        return x[0] + np.minimum(*ends).sum(-1), x[0] + np.maximum(*ends).sum(-1)

    def _relu(self, x):
        flat = self._widened(x).reshape(1 + len(self.low), -1)
        lower, upper = self._range(flat)
        crossing, first = np.flatnonzero((lower < 0) & (upper > 0)), len(flat)
        for neuron in crossing:
            self.low, self.high, self.integer = self.low + [0, 0], self.high + [upper[neuron], 1], self.integer + [0, 1]
        flat, unit = self._widened(flat), np.eye(1 + len(self.low))
        out = flat * (lower >= 0)
        for place, neuron in enumerate(crossing):
            before, after, active = flat[:, neuron], unit[first + 2 * place], unit[first + 2 * place + 1]
            off = lower[neuron] * (unit[0] - active)
            self.rows += [before - after, after - upper[neuron] * active, after - before + off]
            out[:, neuron] = after
        return out.reshape(-1, *x.shape[1:])

    def least(self, rows, within=np.inf):
        """The minimum of the largest of `[1 + variables, rows]`, clipped to `±within`."""
        lower, upper = self._range(rows)
        if lower.max() > within or upper.max() < -within:
            return np.sign(lower.max()) * within
        own = np.reshape([self._widened(row) for row in self.rows], (-1, len(rows)))
        matrix = np.block([[own, np.zeros((len(own), 1))], [rows.T, -np.ones((rows.shape[1], 1))]])
        result = milp(
            np.append(np.zeros(len(self.low)), 1),
            integrality=[*self.integer, 0],
            bounds=Bounds([*self.low, -within], [*self.high, within]),
            constraints=LinearConstraint(matrix[:, 1:], ub=-matrix[:, 0]),
        )
        assert result.status in (0, 2), result.message
        return result.fun if result.success else within

    def verdicts(self, labels):
        """Flat, and unknown where a margin is too close to call."""
        verdicts = []
        for voxel, label in enumerate(labels.flat):
            margins = self.scores[:, label, voxel, None] - np.delete(self.scores[:, :, voxel], label, 1)
            losing = min(self.least(margin[:, None], 2 * CLOSE) for margin in margins.T)
            keeping = self.least(-margins, 2 * CLOSE) if losing < -CLOSE else -np.inf
            cases = [losing > CLOSE, losing >= -CLOSE, keeping > CLOSE, keeping >= -CLOSE]
            answers = [Verdict.ROBUST, Verdict.UNKNOWN, Verdict.MISCLASSIFIED, Verdict.UNKNOWN]
            verdicts.append(np.select(cases, answers, Verdict.UNSTABLE))
        return np.array(verdicts)
