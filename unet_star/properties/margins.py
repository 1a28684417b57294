"""How scores give a label: a voxel has it exactly while each of a few signed sums of its scores is positive."""

from dataclasses import dataclass

import numpy as np

from onnx_ops import Network


@dataclass(frozen=True, eq=False)
class Margins:
    """Each voxel's margins as signed sums of its scores. Both arrays broadcast to `[terms, margins, voxels]`."""

    channels: np.ndarray
    signs: np.ndarray

    @staticmethod
    def count(network: Network) -> int:
        """How many margins a voxel has: one for each rival class, or for each region if the labels are regions."""
        channels = network.graph.shape(network.graph.output)[0]
        return channels if network.labels and network.labels.regions else channels - 1

    @staticmethod
    def of(network: Network, labels: np.ndarray) -> "Margins":
        """The margins that are all positive where the voxels have these `labels`.

        Each is the label's score less a rival's; for regions, a region's logit with the sign of its bit in the label.
        """
        slots = np.arange(Margins.count(network))[:, None]
        if network.labels and network.labels.regions:
            return Margins(*np.broadcast_arrays(slots[None], 2.0 * (labels >> slots & 1)[None] - 1))
        pairs = np.stack(np.broadcast_arrays(labels, slots + (slots >= labels)))
        return Margins(pairs, np.broadcast_to(np.reshape([1.0, -1.0], (2, 1, 1)), pairs.shape))

    def terms(self, values: np.ndarray, voxels: np.ndarray) -> np.ndarray:
        """The entries of `values`, `[channels, all voxels]`, that these voxels' margins read, without signs."""
        return values[self.channels, voxels]
