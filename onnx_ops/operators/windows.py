"""The sliding-window attributes that convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnx_ops.building.registry import choose
from onnx_ops.errors import Refusal, SizeError

Ints = Sequence[int] | None


@dataclass(frozen=True)
class KernelWindow:
    """The sliding window of a convolution or a pool along one axis, with its padding `before` and `after`."""

    length: int  # of the input
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def count(self, ceil_mode: int = 0) -> int:
        room = self.length + self.before + self.after - self.span
        count = (-(-room // self.stride) if ceil_mode else room // self.stride) + 1
        if count < 1:
            raise SizeError(f"its window of {self.span} is longer than its input of {self.length}")
        starts_in_padding = (count - 1) * self.stride >= self.length + self.before
        return count - 1 if ceil_mode and starts_in_padding else count


def windows(
    lengths: Sequence[int], kernel: Sequence[int], strides: Ints, dilations: Ints, pads: Ints, auto_pad: str
) -> list[KernelWindow]:
    choose("auto_pad", auto_pad, "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    rank = len(lengths)
    pads = pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * rank
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    if min(*kernel, *strides, *dilations) < 1 or min(pads) < 0:
        raise Refusal("its kernel, strides and dilations must be positive, and its pads not negative")
    result = []
    for length, size, stride, dilation, *pad in zip(
        lengths, kernel, strides, dilations, pads[:rank], pads[rank:], strict=True
    ):
        if auto_pad.startswith("SAME"):
            total = max((-(-length // stride) - 1) * stride + (size - 1) * dilation + 1 - length, 0)
            pad = [leading_half(total, auto_pad), total - leading_half(total, auto_pad)]
        result.append(KernelWindow(length, size, stride, dilation, *pad))
    return result


def pool_windows(
    lengths: Sequence[int], kernel: Sequence[int], strides: Ints, dilations: Ints, pads: Ints, auto_pad: str
) -> list[KernelWindow]:
    """A pool's window along each axis, padded as in onnxruntime, whose `SAME_*` ignores the dilation and may crop."""

    def same(window: KernelWindow) -> KernelWindow:
        total = (-(-window.length // window.stride) - 1) * window.stride + window.kernel - window.length
        before = int((total + (auto_pad == "SAME_LOWER")) / 2)
        return replace(window, before=before, after=total - before)

    stated = windows(lengths, kernel, strides, dilations, pads, auto_pad)
    return list(map(same, stated)) if auto_pad.startswith("SAME") else stated


def leading_half(total: int, auto_pad: str) -> int:
    return total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
