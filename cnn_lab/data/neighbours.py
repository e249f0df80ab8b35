"""Each vector's most similar others, in time close to linear."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

MOST_COMPARED_WHOLE = 4000
PROBED_CELLS = 4
_CHUNK_VALUES = 2**22


class Neighbours(NamedTuple):
    """For each image, the most similar others, the nearest first."""

    places: np.ndarray
    similarities: np.ndarray


def centred(vectors: Tensor) -> Tensor:
    """Of length 1, without what all of them share."""
    vectors = vectors.flatten(1).nan_to_num()
    return F.normalize(vectors - vectors.mean(0))


def nearest(vectors: np.ndarray, count: int) -> Neighbours:
    """By the cosine of the centred vectors.

    A large set is cut into cells, and a vector is compared only with those of the nearest cells.
    """
    unit = centred(torch.from_numpy(vectors))
    count, probes = min(count, len(unit) - 1), _probes(unit)
    cells = int(probes.max()) + 1
    homes, visits = (_by_cell(each, cells) for each in (probes[:, 0], probes.flatten()))
    # Where too few are found, an image is its own neighbour, at the greatest distance.
    values = torch.full((probes.numel(), count), -1.0)
    places = torch.arange(len(unit)).repeat_interleave(probes.shape[1])[:, None].repeat(1, count)
    for members, visitors in zip(homes, visits, strict=True):
        found, columns = min(count, len(members)), unit[members].T
        for chunk in visitors.split(max(1, _CHUNK_VALUES // max(1, len(members)))):
            images = chunk // probes.shape[1]
            similarities = unit[images] @ columns
            at_home = (chunk % probes.shape[1] == 0).nonzero()[:, 0]
            similarities[at_home, torch.searchsorted(members, images[at_home])] = -1
            best = similarities.topk(found, sorted=False)
            values[chunk, :found], places[chunk, :found] = best.values, members[best.indices]
    best = values.view(len(unit), -1).topk(count)
    return Neighbours(
        places.view(len(unit), -1).gather(1, best.indices).numpy(), best.values.numpy()
    )


def _probes(unit: Tensor) -> Tensor:
    """For each vector its nearest cells, its own first."""
    if len(unit) <= MOST_COMPARED_WHOLE:
        return torch.zeros(len(unit), 1, dtype=torch.int64)
    cells = round(2 * math.sqrt(len(unit)))
    sample = unit[:: max(1, len(unit) // (20 * cells))]
    centres = sample[:: len(sample) // cells][:cells]
    for _ in range(3):  # of k-means, which evens out the cells
        owners = (sample @ centres.T).argmax(1)
        centres = F.normalize(centres.index_add(0, owners, sample))
    chunks = unit.split(max(1, _CHUNK_VALUES // cells))
    return torch.cat([(chunk @ centres.T).topk(PROBED_CELLS).indices for chunk in chunks])


def _by_cell(cell_of: Tensor, cells: int) -> tuple[Tensor, ...]:
    return cell_of.argsort(stable=True).split(torch.bincount(cell_of, minlength=cells).tolist())
