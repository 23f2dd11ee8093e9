"""Reading images, and planting duplicates among them."""

from dataclasses import dataclass
from pathlib import Path
from warnings import catch_warnings

import numpy as np
import torch
from PIL import Image, ImageOps
from sklearn.datasets import load_digits
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.labs.diffusion.config import ImagesConfig

_LEFT_BY_SYSTEMS = {"thumbs.db", "desktop.ini", "__macosx"}
_MOST_PIXELS = 50_000_000  # a JPEG is decoded small, so it may have more
_FEWEST_HELD_OUT = 2  # for a covariance


@dataclass(frozen=True)
class ImageSet:
    """Different images.

    Attributes:
        pixels: From 0 to 1, shape (images, channels, side, side).
        names: Each one's file, or its number.
        copies: How often each stands in the training set. A held-out one has 0.
    """

    pixels: Tensor
    names: list[str]
    copies: Tensor

    @property
    def held_out(self) -> Tensor:
        """The images that no model trains on."""
        return self.pixels[self.copies == 0]

    def training_set(self, *, deduplicated: bool) -> Tensor:
        """Return the images to train on."""
        copies = self.copies.clamp(max=1) if deduplicated else self.copies
        return self.pixels.repeat_interleave(copies, 0)


def load_images(settings: ImagesConfig, random: np.random.Generator) -> ImageSet:
    """Hold some out, and duplicate others. Files with the same pixels count as copies of one."""
    if settings.source is None:
        pixels = torch.tensor(load_digits().images, dtype=torch.float32)[:, None] / 16
        names = [f"digit {number}" for number in range(len(pixels))]
    else:
        pixels, names = _read_folder(Path(settings.source), settings.size, most=settings.most)
    _, first, counts = np.unique(pixels.numpy(), axis=0, return_index=True, return_counts=True)
    held_out = max(round(settings.held_out * len(first)), _FEWEST_HELD_OUT)
    planted = np.repeat(settings.repeats, settings.each)
    if len(first) < held_out + max(len(planted), 1):
        raise InputError(
            f"images: {len(first)} different images are too few to hold out {held_out} and "
            f"duplicate {len(planted)}. Add images, or lower images.each."
        )
    order = random.permutation(len(first))
    counts[order[:held_out]] = 0
    counts[order[held_out:][: len(planted)]] = planted
    return ImageSet(pixels[first], [names[index] for index in first], torch.tensor(counts))


def _read_folder(folder: Path, size: int, *, most: int) -> tuple[Tensor, list[str]]:
    if not folder.is_dir():
        raise InputError(f"images.source: there is no folder {folder}. Give one that holds images.")
    paths = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    paths = [path for path in paths if not any(map(_is_hidden, path.parts))]
    if not paths:
        raise InputError(f"images.source: {folder} holds no files. Put images in it.")
    if len(paths) > most:
        raise InputError(
            f"images.source: {folder} holds {len(paths):,} files, and the limit at this size is "
            f"{most:,}. Give a part, or lower images.size."
        )
    pixels = torch.tensor(np.stack([_read(folder / path, size) for path in paths])).movedim(3, 1)
    gray = bool((pixels == pixels[:, :1]).all())
    return (pixels[:, :1] if gray else pixels) / 255, [path.as_posix() for path in paths]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.casefold() in _LEFT_BY_SYSTEMS


def _read(path: Path, size: int) -> np.ndarray:
    """Return an image as it looks: upright, and on white where it is transparent."""
    formats = "PNG", "JPEG", "GIF", "BMP", "TIFF", "WEBP", "PPM"
    large = InputError(f"images.source: {path} has over {_MOST_PIXELS:,} pixels. Scale it down.")
    try:
        with catch_warnings(action="ignore"), Image.open(path, formats=formats) as file:
            file.draft(None, (8 * size, 8 * size))
            if file.width * file.height > _MOST_PIXELS:
                raise large
            ImageOps.exif_transpose(file, in_place=True)
            image = ImageOps.fit(_eight_bits(file, path).convert("RGBA"), (size, size))
    except Image.DecompressionBombError:
        raise large from None
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError):
        raise InputError(
            f"images.source: {path} is not an image that can be read. Remove it, or save it as PNG."
        ) from None
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image))[..., :3]


def _eight_bits(image: Image.Image, path: Path) -> Image.Image:
    """Scale 16 bits or floats from 0 to 1, which a conversion would clip to white or black."""
    if image.mode[0] not in "IF":
        return image
    values, white = np.asarray(image), 1 if image.mode == "F" else 2**16 - 1
    if not 0 <= values.min() <= values.max() <= white:
        raise InputError(
            f"images.source: {path} has values outside 0 to {white:,}, so white is not known. "
            "Save it with 8 or 16 bits."
        )
    return Image.fromarray((values * np.float32(255.999 / white)).astype(np.uint8))
