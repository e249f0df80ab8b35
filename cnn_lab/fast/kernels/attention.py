"""Attention, one head of one image at a time, so that its scores stay in cache.

The scores are held with a query in each lane, so the softmax never has to look across lanes.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cnn_lab.fast.kernels.bounds import expect
from cnn_lab.fast.kernels.compiler import kernel
from cnn_lab.fast.kernels.products import column_runs, outer_sum, paired, transpose
from cnn_lab.fast.kernels.quantised import HEIGHT, STRIP
from cnn_lab.fast.kernels.sigmoids import at_least, exp2
from cnn_lab.fast.kernels.vectors import LANES, Array, Cell, claim, clamp, grid, loop, pair, scratch


def _attend(queries: Array, keys: Array, values: Array, out: Array, rough: bool) -> None:
    tokens, depth = keys.shape
    step = 2 if paired(keys.dtype) else 1  # how many values share a word
    word, terms = torch.int32 if step == 2 else torch.float32, -(-tokens // step)
    packed_values, asking = scratch(word, terms, depth), scratch(word, depth // step, STRIP)
    scores = scratch(torch.float32, tokens + HEIGHT, STRIP)
    weights = scratch(word, terms, STRIP)
    peaks, shares = scratch(torch.float32, STRIP), scratch(torch.float32, STRIP)

    def token(index: Any) -> Any:
        return clamp(index, 0, tokens - 1)  # past the end, the last one is done again

    def joined(xs: list[Any]) -> Any:
        return pair(*xs) if step == 2 else xs[0]

    for k, c in grid(terms, depth):
        packed_values[k, c] = joined([values[token(k * step + j), c] for j in range(step)])
    for qs in column_runs(tokens):
        lanes = range(0, len(qs) * LANES, LANES)
        for q in loop(len(qs) * LANES, LANES):
            peaks[q] = -torch.inf
            for c in loop(depth, LANES):
                columns = transpose([queries[token(qs[0] + q + i), c] for i in range(LANES)])
                for j in range(0, LANES, step):
                    asking[(c + j) // step, q] = joined(columns[j : j + step])
        for top in loop(tokens, HEIGHT):
            rows = [keys.at(token(top + i)) for i in range(HEIGHT)]
            products = (
                ((row.spread(k * step) for row in rows), [asking[k, q] for q in lanes])
                for k in loop(depth // step)
            )
            sums = outer_sum([[0] * len(qs)] * HEIGHT, products)
            for q, column in zip(lanes, zip(*sums, strict=True), strict=True):
                peak = peaks[q]
                for i, score in enumerate(column):
                    scores[top + i, q], peak = score, at_least(score, peak)
                peaks[q] = peak
        for q in loop(len(qs) * LANES, LANES):
            peak, total = peaks[q], Cell()
            scores[tokens, q] = -torch.inf
            for k in loop(terms):
                powers = [exp2(scores[k * step + j, q] - peak, rough) for j in range(step)]
                weights[k, q] = joined(powers)
                total.value += sum(powers)
            shares[q] = 1 / total.value
        last = clamp(tokens - qs[0], 0, len(qs) * LANES) - 1
        for top in loop(last + 1, HEIGHT):
            ms = [clamp(top + i, 0, last) for i in range(HEIGHT)]
            for cs in column_runs(depth):
                products = (
                    ((weights.spread(k, m) for m in ms), [packed_values[k, c] for c in cs])
                    for k in loop(terms)
                )
                for m, row in zip(ms, outer_sum([[0] * len(cs)] * HEIGHT, products), strict=True):
                    for c, mixed in zip(cs, row, strict=True):
                        out[qs[0] + m, c] = mixed * shares.spread(m)


@kernel
def _attention(qkv: Array, out: Array, *, rough: bool) -> None:
    batch, tokens, _, heads, depth = qkv.shape
    expect(qkv, batch, tokens, 3, heads, depth // LANES * LANES)
    expect(out, batch, tokens, heads, depth)

    def by_token(start: Array, stride: int) -> Array:
        return replace(start, shape=(tokens, depth), strides=(stride, 1))

    for part in claim(batch * heads):
        n = part // heads
        head = part - n * heads
        q, k, v = (by_token(qkv.at(n, 0, which, head), qkv.strides[1]) for which in range(3))
        _attend(q, k, v, by_token(out.at(n, 0, head), out.strides[1]), rough)


def attention(qkv: Tensor, out: Tensor, rough: bool) -> None:
    """`qkv` is (batch, token, 3, head, channel). Its queries are scaled for a softmax to base 2."""
    _attention(qkv, out, rough=rough)
