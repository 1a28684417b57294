from unet_star.study.measures import Structures
from unet_star.study.truth import Truth


def measure(reference, verdicts, channels, expected=None, mask=None, spacing=None, regions=False, asked=None):
    """What verdicts prove, for a model with so many channels and a mask on its own grid."""
    truth = None if mask is None else Truth.of(mask, mask.shape, asked=asked)
    structures = Structures(channels if regions else channels - 1, regions, spacing)
    return structures.proved(reference, verdicts, expected, truth, asked)
