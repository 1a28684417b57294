"""The rules of the nonlinear layer kinds, one file for each. A kind that has none is left to the star."""

from onnx_ops import layers
from unet_star.gain.sectors.base import Sector
from unet_star.gain.sectors.curve import CurveSector
from unet_star.gain.sectors.normalise import NormaliseSector
from unet_star.gain.sectors.products import MatMulSector, ProductSector
from unet_star.gain.sectors.relu import ReluSector
from unet_star.gain.sectors.softmax import SoftmaxSector

SECTORS: dict[type, type[Sector]] = {
    layers.Relu: ReluSector,
    layers.Curve: CurveSector,
    layers.Wave: CurveSector,
    layers.Elementary: CurveSector,
    layers.Normalise: NormaliseSector,
    layers.Product: ProductSector,
    layers.MatMul: MatMulSector,
    layers.Softmax: SoftmaxSector,
}
