"""Calling the user's own function or torch module on one image, and reading what it returns as labels."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
from onnxruntime import RunOptions

from onnx_ops.inference.black_box import Output
from onnx_ops.labelling.outputs import check_regions
from unet_star.errors import InputError
from unet_star.study.deployment import Deployment

LARGEST_LABEL = 2**15 - 1


class Predictor:
    """A function from a float32 `[channel, z, y, x]` array to labels `[z, y, x]` or scores `[class, z, y, x]`.

    How its output is read is settled on the first image, which is the clean one.
    """

    device = "cpu"
    is_3d = False  # whether the code needs a z axis even for a 2D image
    overshoot = 0.5  # the share by which probabilities may leave their range, once a spline has resampled them

    def __init__(self, code: Callable[..., Any], deployment: Deployment) -> None:
        self.code = code
        self.deployment = deployment
        self._is_settled = False
        self._threshold: float | None = None  # None if the output holds labels
        self._shapes: dict[tuple[int, ...], tuple[int, ...]] = {}  # the output's shape, by the input's

    def values(self, image: np.ndarray) -> np.ndarray:
        """The output as `[channel, z, y, x]`. The code gets a copy of the image, which it may change."""
        return _arranged(self._call(np.array(image, np.float32)), image.shape[1:])

    def run(self, image: np.ndarray, switch: RunOptions | None = None) -> Output:
        values = self.values(image)
        if not self._is_settled:
            self._threshold = self._threshold_of(values)
            self._is_settled = True
        if (first := self._shapes.setdefault(image.shape, values.shape)) != values.shape:
            raise InputError(f"the model returns the shape {first} for one input and {values.shape} for another")
        if self._threshold is None:
            if not _holds_labels(values):
                raise InputError(f"the model must return one whole label from 0 to {LARGEST_LABEL:,} for each voxel")
            return Output(values.astype(np.min_scalar_type(int(values.max()))), None, False, None)
        scores = values.astype(np.float32, copy=False)
        return Output(scores, self._threshold, self.deployment.labels == "regions" and len(scores) > 1, scores)

    def _call(self, image: np.ndarray) -> Any:
        return self.code(image)

    def _ends_in_sigmoid(self) -> bool:
        return False

    def _threshold_of(self, values: np.ndarray) -> float | None:
        """The threshold for a one-channel or region output, or None if the output holds labels. An ambiguous output is
        refused."""
        rule = self.deployment.labels
        if self.deployment.threshold is not None:
            if len(values) > 1 and rule != "regions":
                raise InputError(f"a threshold cuts masks, and the model has {len(values)} channels; state regions")
            check_regions(None, len(values))
            return self.deployment.threshold
        if len(values) == 1 and _holds_labels(values) and not self._ends_in_sigmoid():
            return None
        if len(values) == 1 and values.dtype.kind in "iu":
            raise InputError(f"the model must return labels from 0 to {LARGEST_LABEL:,}, not {_ends(values)}")
        may_be_probabilities = -self.overshoot * values.max() <= values.min() and values.max() <= 1 + self.overshoot
        is_softmax = len(values) > 1 and np.allclose(values.sum(0), 1, atol=1e-2)
        if len(values) > 1 and rule != "regions":
            if rule is None and may_be_probabilities and not is_softmax:
                raise InputError("the model's scores may be probabilities that do not sum to 1; state its labels rule")
            return 0.0
        check_regions(None, len(values))
        if self._ends_in_sigmoid() or values.dtype == bool:
            return 0.5
        if may_be_probabilities or not (values < 0).any():
            raise InputError(f"the model's scores, {_ends(values)}, may be no logits; state its threshold")
        return 0.0


class ModulePredictor(Predictor):
    """Calls a torch module, on the device and in the number type of its own weights."""

    overshoot = 0.0

    def __init__(self, code: Any, deployment: Deployment) -> None:
        import torch

        super().__init__(code, deployment)
        layers = [layer for layer in code.modules() if layer.training]
        if any(
            getattr(one, "track_running_stats", False) or "Drop" in type(one).__name__ and getattr(one, "p", 1)
            for one in layers
        ):
            raise InputError("the module is in training mode, in which it is another function; call eval() on it first")
        weights = [weight for weight in code.parameters() if weight.is_floating_point()]
        self._like = weights[0] if weights else torch.zeros(())
        self.is_3d = any(weight.ndim == 5 for weight in weights)
        self._is_sigmoid = False
        self.device = self._like.device.type

    def _call(self, image: np.ndarray) -> Any:
        import torch

        sigmoids: list[Any] = []

        class Watch(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
                result = function(*args, **kwargs or {})
                if getattr(function, "__name__", "").rstrip("_") in ("sigmoid", "special_expit"):
                    sigmoids.append(result)
                return result

        module: Any = self.code
        batch = torch.from_numpy(image if self.is_3d or image.shape[1] > 1 else image[:, 0])[None].to(self._like)
        with torch.no_grad(), nullcontext() if self._is_settled else Watch():
            output = self._chosen(module(batch))
        self._is_sigmoid |= any(output is result for result in sigmoids)
        return output

    def _chosen(self, output: Any) -> Any:
        """The module's output to segment by: of several, the one that is named, or else the only largest one."""
        if not isinstance(output, dict | list | tuple):
            return output
        named = output if isinstance(output, dict) else {str(place): one for place, one in enumerate(output)}
        if self.deployment.output in named:
            return named[self.deployment.output]
        sizes = {name: one[0, 0].numel() if one.ndim > 3 else 0 for name, one in named.items()}
        largest = [name for name, size in sizes.items() if size == max(sizes.values())]
        if self.deployment.output or len(largest) > 1:
            raise InputError(f"state which output of the module to segment by: {', '.join(named)}")
        return named[largest[0]]

    def _ends_in_sigmoid(self) -> bool:
        return self._is_sigmoid


def _arranged(result: Any, size: tuple[int, ...]) -> np.ndarray:
    """A model's result as a `[channel, z, y, x]` array, whether or not it has axes for the batch, the channel or a lone
    z."""
    if hasattr(result, "detach"):
        result = result.detach().cpu()
        result = result.float() if result.is_floating_point() else result
    values = np.asarray(result)
    if values.dtype.kind not in "buif" or not values.size:
        raise InputError(f"the model must return an array of labels or scores, not {type(result).__name__}")
    own = size[1:] if size[0] == 1 else size
    if values.shape[-len(own) :] == own and (size[0] == 1 or np.prod(values.shape[:-4]) == 1):
        return values.reshape(-1, *size)
    has_channels_last = values.shape[-len(own) - 1 : -1] == own
    if values.ndim < 3 or np.prod(values.shape[:-4]) != 1 or has_channels_last:
        raise InputError(
            f"the model returns the shape {values.shape}; give labels [z, y, x] or scores [class, z, y, x]"
        )
    return values.reshape(-1, *values.shape[-3:])


def _ends(values: np.ndarray) -> str:
    """The range of some values, in words for a message."""
    return f"from {values.min():.3g} to {values.max():.3g}"


def _holds_labels(values: np.ndarray) -> bool:
    is_whole = values.dtype.kind in "bui" or bool((values == np.rint(values)).all())
    return len(values) == 1 and is_whole and 0 <= values.min() <= values.max() <= LARGEST_LABEL
