"""Find images that are nearly the same: resized, recompressed, brightened, cropped or in a burst.

A copy must be much nearer than an image's other neighbours, so a set of look-alikes has few.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cnn_lab.data.neighbours import Neighbours, nearest

NEIGHBOURS = 32  # so a burst of up to about 30 pictures stands out from the rest
FEATURE_DISTANCE, FEATURE_NEARNESS = 0.1, 0.3  # at most, and as a share of the last neighbour's
THUMBNAIL_DISTANCE, THUMBNAIL_NEARNESS = 0.12, 1.5
CHECKED_NEIGHBOURS, LEAST_SIMILARITY, OUTLINE_NEARNESS = 4, 0.6, 0.6
SAME = 0.002  # outlines so near are copies even among many more, as the frames of a video are
CHANCE_SHARE, LEAST_SHARE_OF_LIMIT = 0.25, 0.125
_CHUNK = 2048


class Copies(NamedTuple):
    """Pairs of images, the most similar first."""

    pairs: np.ndarray
    similarities: np.ndarray


def by_features(neighbours: Neighbours) -> Copies:
    """From the neighbours of each image among a backbone's features."""
    distances = 1 - neighbours.similarities
    limits = (FEATURE_NEARNESS * distances[:, -1:]).clip(1e-4, FEATURE_DISTANCE)
    images, ranks = np.nonzero(distances <= limits)
    return _sorted(images, neighbours.places[images, ranks], distances[images, ranks])


def by_thumbnails(thumbnails: np.ndarray, labels: np.ndarray) -> Copies:
    """Coarse outlines propose the pairs, and the thumbnails, laid over each other, decide.

    `labels` is equal for images that are labelled alike.
    """
    pixels = torch.from_numpy(thumbnails)
    outlines = torch.cat([_outlines(chunk) for chunk in pixels.split(_CHUNK)])
    places, similarities = nearest(outlines.numpy(), NEIGHBOURS)
    room = 1 - similarities[:, -1]
    reach = (OUTLINE_NEARNESS * room).clip(SAME, 1 - LEAST_SIMILARITY)
    images, ranks = np.nonzero(1 - similarities[:, :CHECKED_NEIGHBOURS] <= reach[:, None])
    distances = _aligned_distances(pixels, images, places[images, ranks])
    near = distances <= THUMBNAIL_DISTANCE
    images, ranks, distances = images[near], ranks[near], distances[near]
    checked, index = np.unique(images, return_inverse=True)
    usual = [_aligned_distances(pixels, checked, others) for others in places[checked, -3:].T]
    # Simple pictures match by chance. The more crowded an image's outline and the set's, the
    # nearer a copy must be.
    limits = THUMBNAIL_NEARNESS * np.median(room) * room[checked] * np.min(usual, 0)
    others, ratios = places[images, ranks], distances / limits[index].clip(min=1e-9)
    most = _without_chance(ratios, labels[images] != labels[others])
    near = (ratios <= most) | (1 - similarities[images, ranks] <= SAME)
    return _sorted(images[near], others[near], distances[near])


def _without_chance(ratios: np.ndarray, differ: np.ndarray) -> float:
    """Copies share their label. While the weakest matches often do not, halve the limit."""
    most = 1.0
    while most > LEAST_SHARE_OF_LIMIT:
        weakest = (most / 4 < ratios) & (ratios <= most)
        if differ[weakest].sum() <= CHANCE_SHARE * weakest.sum():
            break
        most /= 2
    return most


def _sorted(images: np.ndarray, others: np.ndarray, distances: np.ndarray) -> Copies:
    pairs, first = np.unique(np.sort(np.stack([images, others], 1)), axis=0, return_index=True)
    order = np.argsort(distances[first], kind="stable")
    return Copies(pairs[order], 1 - distances[first][order])


def _standardised(thumbnails: Tensor) -> Tensor:
    """(image, y, x, colour), of length 1 and without brightness or tint. A flat image is zeros."""
    x = thumbnails.float()
    x -= x.mean((1, 2), keepdim=True)
    return x / x.flatten(1).norm(dim=1).clamp(min=1)[:, None, None, None]


def _outlines(thumbnails: Tensor) -> Tensor:
    """The lowest frequencies of the brightness and of two colour differences."""
    red, green, blue = _standardised(thumbnails).unbind(3)
    side = thumbnails.shape[1]
    waves = torch.cos(torch.arange(6)[:, None] * (torch.arange(side) + 0.5) * torch.pi / side)
    waves = F.normalize(waves)
    planes = [(red + green + blue, 6), (2 * (red - blue), 4), (red + blue - 2 * green, 3)]
    parts = [(waves[:n] @ plane @ waves[:n].T).flatten(1)[:, 1:] for plane, n in planes]
    return F.normalize(torch.cat(parts, 1))


def _aligned_distances(thumbnails: Tensor, images: np.ndarray, others: np.ndarray) -> np.ndarray:
    """One minus each pair's correlation, less what a small shift, zoom or turn would explain."""
    distances = [torch.empty(0)]
    for start in range(0, len(images), _CHUNK):
        a, b = (
            _standardised(thumbnails[each[start : start + _CHUNK]]) for each in (images, others)
        )
        distances.append(_unexplained(a, b).where(a.flatten(1).any(1) & b.flatten(1).any(1), 1))
    return torch.cat(distances).numpy()


def _unexplained(a: Tensor, b: Tensor) -> Tensor:
    mean, side = (a + b) / 2, a.shape[1] - 2
    down = mean[:, 2:, 1:-1] - mean[:, :-2, 1:-1]
    across = mean[:, 1:-1, 2:] - mean[:, 1:-1, :-2]
    x = torch.linspace(-1, 1, side)[:, None]
    y = x[:, None]
    moves = [down, across, y * down, x * across, x * down - y * across]
    tones = [mean[:, 1:-1, 1:-1], torch.full_like(down, 1 / side)]
    basis = torch.stack(moves + tones, 1).flatten(2)
    difference = (a - b)[:, 1:-1, 1:-1].flatten(1)[..., None]
    # The ridge makes large moves costly, or any smooth picture could become any other.
    gram, overlaps = basis @ basis.mT + 0.01 * torch.eye(basis.shape[1]), basis @ difference
    explained = (overlaps * torch.linalg.solve(gram, overlaps)).sum((1, 2))
    return (difference.square().sum((1, 2)) - explained) / 2
