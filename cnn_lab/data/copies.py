"""Find images that are nearly the same, from a vector for each, and join them into groups."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

NEIGHBOURS = 24
COPY_SIMILARITY = 0.9
COPY_NEARNESS = 0.25  # its distance, as a share of the distance to the last neighbour
_CHUNK_VALUES = 2**24


class Neighbours(NamedTuple):
    """For each image, the most similar others, the nearest first."""

    places: np.ndarray
    similarities: np.ndarray


class Copies(NamedTuple):
    """Pairs of images, the most similar first."""

    pairs: np.ndarray
    similarities: np.ndarray


def nearest(vectors: np.ndarray) -> Neighbours:
    """By the cosine of the centred vectors."""
    unit = torch.from_numpy(vectors).flatten(1).nan_to_num()
    unit = F.normalize(unit - unit.mean(0))
    count, step, found = min(NEIGHBOURS, len(unit) - 1), max(1, _CHUNK_VALUES // len(unit)), []
    for start in range(0, len(unit), step):
        similarities = unit[start : start + step] @ unit.T
        similarities.diagonal(start).fill_(-2)
        found.append(similarities.topk(count))
    values, places = (torch.cat(parts).numpy() for parts in zip(*found, strict=True))
    return Neighbours(places, values)


def near_copies(neighbours: Neighbours) -> Copies:
    """A copy is much nearer than other neighbours are, so a set of look-alikes has few."""
    places, similarities = neighbours
    distances = 1 - similarities
    near = (distances <= COPY_NEARNESS * distances[:, -1:]) | (distances < 1e-4)
    images, ranks = np.nonzero(near & (similarities >= COPY_SIMILARITY))
    pairs = np.sort(np.stack([images, places[images, ranks]], 1))
    pairs, first = np.unique(pairs, axis=0, return_index=True)
    similarities = similarities[images, ranks][first]
    order = np.argsort(-similarities, kind="stable")
    return Copies(pairs[order], similarities[order])


def joined(groups: np.ndarray, pairs: np.ndarray, most: int) -> np.ndarray:
    """Each image's group, once the groups of each pair are one. The lowest number names it.

    No more than `most` groups become one, or a chain of look-alikes could swallow the set.
    """
    names, index = np.unique(groups, return_inverse=True)
    parents, sizes = list(range(len(names))), [1] * len(names)

    def root(group: int) -> int:
        while parents[group] != group:
            parents[group] = parents[parents[group]]
            group = parents[group]
        return group

    for pair in index[pairs].tolist():
        low, high = sorted(map(root, pair))
        if low != high and sizes[low] + sizes[high] <= most:
            parents[high] = low
            sizes[low] += sizes[high]
    return names[[root(group) for group in range(len(names))]][index]
