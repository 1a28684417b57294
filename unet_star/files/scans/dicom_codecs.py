"""Decoding compressed DICOM pixels, with pydicom and the codecs of imagecodecs.

pydicom alone cannot read lossless or 12-bit JPEG, so this module is also a decoder plugin for it. The plugin serves all
JPEG families, so that the values do not depend on which other plugins are installed.
"""

import warnings

import imagecodecs
import numpy as np
from pydicom import Dataset, uid
from pydicom.pixels import get_decoder, pixel_array
from pydicom.pixels.decoders.base import DecodeRunner

PLUGIN = "unet-star"
SYNTAXES = (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, *uid.JPEG2000TransferSyntaxes)
DECODER_DEPENDENCIES = dict.fromkeys(SYNTAXES, ("imagecodecs",))  # pydicom asks each plugin for this
_END_OF_IMAGE = b"\xff\xd9"


def decompressed(file: Dataset) -> np.ndarray:
    """The stored values of all frames of a compressed file. A frame that is cut short or missing is an error."""
    syntax = file.file_meta.TransferSyntaxUID
    plugin = PLUGIN if syntax in SYNTAXES else "pydicom"
    if plugin == PLUGIN and PLUGIN not in get_decoder(syntax).available_plugins:
        get_decoder(syntax).add_plugin(PLUGIN, (__name__, decode_frame.__name__))
    with warnings.catch_warnings():
        # Pydicom's warning that a segment is too long, so that its runs are out of step.
        warnings.filterwarnings("error", "The decoded RLE segment")
        try:
            return pixel_array(file, decoding_plugin=plugin)
        except StopIteration:
            raise ValueError("a frame is missing") from None


def is_available(syntax: str) -> bool:
    """Whether the plugin decodes this transfer syntax."""
    return syntax in SYNTAXES


def decode_frame(data: bytes, runner: DecodeRunner) -> bytes:
    """One compressed frame's samples, pixel by pixel. pydicom then corrects their sign and colour space."""
    if _END_OF_IMAGE not in data:  # libjpeg would make up the rest of the frame
        raise ValueError("a frame is cut short")
    if runner.transfer_syntax in uid.JPEG2000TransferSyntaxes:
        samples = imagecodecs.jpeg2k_decode(data)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):  # the codec has undone these
            runner.set_option("photometric_interpretation", "RGB")
    elif runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        samples = imagecodecs.jpegls_decode(data)
    else:
        unconverted = "RGB" if runner.samples_per_pixel == 3 else None
        samples = imagecodecs.jpeg8_decode(data, colorspace=unconverted, outcolorspace=unconverted)
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * samples.itemsize)
    return samples.tobytes()
