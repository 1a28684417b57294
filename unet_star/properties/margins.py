"""How scores give a label: a voxel has it exactly while each of a few signed sums of its scores is positive."""

from dataclasses import dataclass

import numpy as np

from onnx_ops import Network


@dataclass(frozen=True, eq=False)
class Margins:
    """The terms of those sums, each `[terms, slots, voxels]` or broadcasting to that."""

    channels: np.ndarray
    signs: np.ndarray

    @staticmethod
    def count(network: Network) -> int:
        channels = network.graph.shape(network.graph.output)[0]
        return channels if network.labels and network.labels.regions else channels - 1

    @staticmethod
    def of(network: Network, labels: np.ndarray) -> "Margins":
        """Each region's logit with the sign of its bit; or else the label's score less each rival's."""
        slots = np.arange(Margins.count(network))[:, None]
        if network.labels and network.labels.regions:
            return Margins(*np.broadcast_arrays(slots[None], 2.0 * (labels >> slots & 1)[None] - 1))
        pairs = np.stack(np.broadcast_arrays(labels, slots + (slots >= labels)))
        return Margins(pairs, np.broadcast_to(np.reshape([1.0, -1.0], (2, 1, 1)), pairs.shape))

    def terms(self, values: np.ndarray, voxels: np.ndarray) -> np.ndarray:
        """Each term's entry of `[channels, all voxels]`, without its sign."""
        return values[self.channels, voxels]
