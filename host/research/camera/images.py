"""Reading camera frames: PNG and TIFF, of 8 or 16 bits."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from edge.contracts.errors import PolarpulseError
from edge.pulses.network import quiet_stderr

SUFFIXES = (".png", ".tif", ".tiff")
MAX_MEGAPIXELS = 40

# Rows by columns, in the camera's counts: uint8 or uint16, as in the file.
Pixels = NDArray[np.unsignedinteger[Any]]


def image_paths(path: Path) -> list[Path]:
    """A file itself, or the images in a folder, with frame_9 before frame_10."""
    if not path.is_dir():
        return [path]
    paths = [one for one in path.iterdir() if one.suffix.lower() in SUFFIXES and not one.name.startswith(".")]
    if not paths:
        raise PolarpulseError(f"{path}: holds no images; expected files that end in {', '.join(SUFFIXES)}")
    return sorted(paths, key=lambda one: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), one.name), one))


def read_image(path: Path) -> Pixels:
    """The only frame of a file."""
    frames = read_frames(path)
    frame = next(frames)
    if next(frames, None) is not None:
        raise PolarpulseError(f"{path}: holds several frames where one is expected; save one to a file")
    return frame


def read_frames(path: Path) -> Iterator[Pixels]:
    """Every page of a file, one at a time. Colour becomes the mean of red, green and blue."""
    with _decoding(path):
        image = Image.open(path, formats=("PNG", "TIFF"))
    with image:
        with _decoding(path):
            pages = getattr(image, "n_frames", 1)
        for page in range(pages):
            with _decoding(path):
                image.seek(page)
                frame = _grey(image, path)
            yield frame


def _grey(image: Any, path: Path) -> Pixels:
    if image.width * image.height > MAX_MEGAPIXELS * 1e6:
        raise _too_large(path)
    if image.mode == "L" or image.mode.startswith("I;16"):
        return np.array(image).astype(np.uint8 if image.mode == "L" else np.uint16, copy=False)
    if image.mode in ("I", "F"):
        raise PolarpulseError(f"{path}: has signed or 32-bit pixels; save it with 8 or 16 bits, unsigned")
    # Pillow would keep only the high bytes, which leaves a 12-bit camera with 16 levels.
    if any(";16" in str(tile[3]) for tile in image.tile):
        raise PolarpulseError(f"{path}: has several channels of 16 bits; save it as 16-bit grey")
    # Not luminance: that would all but drop the light of a blue laser.
    return np.asarray((np.asarray(image.convert("RGB")).sum(axis=2, dtype=np.uint16) + 1) // 3, np.uint8)


def _too_large(path: Path) -> PolarpulseError:
    return PolarpulseError(f"{path}: larger than the {MAX_MEGAPIXELS} megapixels allowed; crop or bin it")


@contextmanager
def _decoding(path: Path) -> Iterator[None]:
    # libtiff complains on descriptor 2, and Pillow through warnings, before either raises.
    with quiet_stderr(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            yield
        except Image.DecompressionBombError:
            raise _too_large(path) from None
        except UnidentifiedImageError:
            raise PolarpulseError(f"{path}: not a PNG or TIFF image of 8 or 16 bits") from None
        except (EOFError, KeyError, OSError, SyntaxError, TypeError, ValueError) as error:
            cause = getattr(error, "strerror", None) or f"damaged or cut short ({error}); copy it again"
            raise PolarpulseError(f"{path}: {cause}") from None
