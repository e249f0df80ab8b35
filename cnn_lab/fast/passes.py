"""Rewrite a network: cut its blocks into operations, then join those that one kernel can do."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from torch import nn

from cnn_lab.fast import operations as op
from cnn_lab.fast import transformer
from cnn_lab.fast.backbone import Backbone
from cnn_lab.fast.kernels.functions import ACTIVATIONS as JOINABLE
from cnn_lab.fast.kernels.lrn import Response
from cnn_lab.fast.kernels.pooling import Window
from cnn_lab.fast.operations import Operation
from cnn_lab.fast.transformer import FrozenTransformer
from cnn_lab.network import Network, chains, layers
from cnn_lab.network.pretrained import Pretrained

MONOTONIC = ("relu", "leaky_relu")
MAX_LRN_CHANNELS = 512
MAX_LRN_RADIUS = 8


def rewrite(
    network: Network, start: int = 0, stop: int | None = None, quantise: bool = False
) -> Operation:
    """It takes and gives what `network(x, start, stop)` does."""
    normalize = op.Normalize(network.normalize, isinstance(network.blocks[0], layers.Conv))
    first = op.to_channels_last if start else normalize
    operations = [
        replace(each, quantise=quantise) if isinstance(each, FrozenTransformer) else each
        for each in _optimise(network.part(start, stop))
    ]
    return op.Sequence([first, *operations, op.to_channels_first])


def _optimise(blocks: Iterable[nn.Module]) -> list[Operation]:
    operations = _pool_before_activation(list(_lower(blocks)))
    for rule in (_batch_norm_and_activation, _activation_and_lrn, _conv_or_lrn_and_pool):
        operations = _join(operations, rule)
    return operations


def _lower(blocks: Iterable[nn.Module]) -> Iterator[Operation]:
    """Each block as the smallest things that it does."""
    for block in blocks:
        assert isinstance(block, layers.Block)
        match block:
            case chains.Repeat():
                for copy in block.copies:
                    assert isinstance(copy, chains.Chain)
                    yield from _lower(copy)
            case chains.Residual():
                yield op.Residual(op.Sequence(_optimise(block.blocks)), block.projection)
            case layers.Conv():
                yield op.Conv(block)
                if block.norm is not None:
                    yield op.BatchNorm(block.norm)
            case layers.BatchNorm() if len(block.in_shape) == 3:
                yield op.BatchNorm(block.norm)
            case layers.Pool(kind="max_pool") if block.kernel <= op.MAX_POOL_KERNEL:
                out, before, _ = block.sliding
                yield op.LrnPool(None, Window(block.kernel, block.stride, before, out))
            case layers.Lrn(settings=lrn) if (
                lrn.beta == 0.75
                and lrn.radius <= MAX_LRN_RADIUS
                and block.in_shape[0] <= MAX_LRN_CHANNELS
            ):
                yield op.LrnPool(Response("none", lrn.radius, lrn.bias, lrn.alpha), None)
            case layers.Dropout():
                yield op.Dropout(block)
            case Pretrained() if transformer.suits(block):
                yield FrozenTransformer(block)
            case Pretrained() if block.lr_scale > 0:
                yield Backbone(block)
            case layers.Activation():
                pass
            case _:  # these apply their activation themselves
                yield op.Dense(block) if isinstance(block, layers.Dense) else op.Plain(block)
                continue
        if block.activation != "none":
            yield op.Activation(block.activation)


def _pool_before_activation(operations: list[Operation]) -> list[Operation]:
    """A monotonic activation gives the same after a max pool, where it has fewer values to do."""
    for index in range(len(operations) - 2):
        match operations[index : index + 3]:
            case [op.Conv(), op.Activation(name) as first, op.LrnPool(None) as second] if (
                name in MONOTONIC
            ):
                operations[index + 1 : index + 3] = second, first
    return operations


def _join(
    operations: list[Operation], rule: Callable[[Operation, Operation], Operation | None]
) -> list[Operation]:
    """Replace each pair of neighbours for which `rule` gives one operation."""
    result = operations[:1]
    for operation in operations[1:]:
        if joined := rule(result[-1], operation):
            result[-1] = joined
        else:
            result.append(operation)
    return result


def _batch_norm_and_activation(first: Operation, second: Operation) -> Operation | None:
    match first, second:
        case op.BatchNorm(norm, "none"), op.Activation(name) if name in JOINABLE:
            return op.BatchNorm(norm, name)
    return None


def _activation_and_lrn(first: Operation, second: Operation) -> Operation | None:
    match first, second:
        case op.Activation(name), op.LrnPool(Response() as response, None) if name in JOINABLE:
            return op.LrnPool(response._replace(activation=name), None)
    return None


def _conv_or_lrn_and_pool(first: Operation, second: Operation) -> Operation | None:
    match first, second:
        case (op.Conv(window=None) | op.LrnPool(window=None)) as before, op.LrnPool(None, window):
            return replace(before, window=window)
    return None
