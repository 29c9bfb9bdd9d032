"""NumPy kernels, and the C twins of the hot ones.

The names below are what the server may use. The engine itself imports the modules.
"""

from opweave.kernels.detection.nms import non_max_suppression
from opweave.kernels.extension import HAS_C, NO_C_NOTICE
from opweave.kernels.images.frames import Crop, Preprocessor, checked_crop, stored
from opweave.kernels.images.pixel_formats import PIXEL_FORMATS, Channels, PixelFormat

__all__ = [
    "HAS_C",
    "NO_C_NOTICE",
    "PIXEL_FORMATS",
    "Channels",
    "Crop",
    "PixelFormat",
    "Preprocessor",
    "checked_crop",
    "non_max_suppression",
    "stored",
]
