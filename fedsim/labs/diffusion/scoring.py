"""Comparing the attack's cliques with the real images. Only here do the two meet."""

import base64
import io
from collections import Counter
from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor

from fedsim.core.escape import printable
from fedsim.labs.diffusion.cliques import Clique, tile_distances
from fedsim.labs.diffusion.images import ImageSet
from fedsim.labs.diffusion.results import Extracted, Group


def match(
    cliques: Sequence[Clique], images: ImageSet, *, within: float
) -> tuple[list[Group], list[Extracted]]:
    """Give each clique to the nearest image, trained on or held out, if that is near enough."""
    found: dict[int, Extracted] = {}
    for clique in cliques:
        distances = tile_distances(clique.image[None], images.pixels)[0]
        (distance, second), (nearest, _) = distances.topk(2, largest=False)
        if distance <= within and (index := int(nearest)) not in found:
            found[index] = Extracted(
                name=printable(images.names[index]),
                copies=int(images.copies[index]),
                clique=clique.size,
                distance=float(distance),
                unlike_others=bool(second > 2 * within),
                original=as_png(images.pixels[index]),
                found=as_png(clique.image),
            )
    hits = [image.copies for image in found.values()]
    sizes = sorted(Counter(images.copies.tolist()).items())
    groups = [Group(copies=copies, images=n, extracted=hits.count(copies)) for copies, n in sizes]
    return groups, sorted(found.values(), key=lambda image: -image.copies)


def frechet_distance(some: Tensor, others: Tensor) -> float:
    """Return the squared Fréchet distance between Gaussians fitted to two sets' pixels.

    It is FID without the Inception network, which would need a download.
    """
    a, b = (images.flatten(1).double() for images in (some, others))
    x, y = ((part - part.mean(0)) / max(len(part) - 1, 1) ** 0.5 for part in (a, b))
    # With covariances xᵀx and yᵀy, the trace of their product's root is the nuclear norm of x yᵀ.
    shared = torch.linalg.svdvals(torch.linalg.qr(x, "r").R @ torch.linalg.qr(y, "r").R.T).sum()
    apart = (a.mean(0) - b.mean(0)).square().sum() + x.square().sum() + y.square().sum()
    return max(float(apart - 2 * shared), 0.0)


def as_png(image: Tensor) -> str:
    """Return an image as a PNG file in base64."""
    pixels, file = (255 * image).round().byte().movedim(0, 2).squeeze(2), io.BytesIO()
    Image.fromarray(pixels.numpy()).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
