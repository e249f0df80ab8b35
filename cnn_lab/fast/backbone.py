"""A backbone that learns: its traced graph, with kernels in place of the patterns that have one.

The patterns are layers and their neighbours, so they turn up in any family of networks.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from cnn_lab.fast import operations as op
from cnn_lab.fast.kernels import batch_norm, convolution, excitation, pixels, pooling
from cnn_lab.fast.kernels.tiles import Sliding
from cnn_lab.network.convolution import SafeConvolutions, conv2d
from cnn_lab.network.layers import ACTIVATIONS
from cnn_lab.network.pretrained import Pretrained

MIN_BATCH = 4
_ACTIVATIONS = {
    "Identity": "none",
    "ReLU": "relu",
    "ReLU6": "relu6",
    "SiLU": "silu",
    "Hardswish": "hard_swish",
    "GELU": "gelu",
}
_PLAIN = ACTIVATIONS | {"relu6": F.relu6, "hard_swish": F.hardswish}


class Backbone:
    """Scoring in fp32 runs the plain module, so that `predict` never waits for the compiler."""

    def __init__(self, block: Pretrained) -> None:
        self.block = block
        self._graphs: dict[tuple[bool, ...], Callable[[Tensor], Tensor] | None] = {}

    def __call__(self, x: Tensor) -> Tensor:
        block = self.block
        if len(x) >= MIN_BATCH and (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")):
            # A trace holds the branches that were taken, which may depend on the mode.
            mode = tuple(module.training for module in block.module.modules())
            if mode not in self._graphs:
                self._graphs[mode] = rewrite(block.module)
            if (graph := self._graphs[mode]) and not x.requires_grad:
                given = torch.stack([block.mean, 1 / block.std]).flatten(1)
                x = pixels.standardise(x, given, op.native_precision())
                return op.to_channels_last(graph(op.to_channels_first(x)))
        return op.Plain(block)(x)


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        childless = next(module.children(), None) is None
        return (
            childless or isinstance(module, nn.BatchNorm2d) or super().is_leaf_module(module, name)
        )


def rewrite(model: nn.Module) -> fx.GraphModule | None:
    """None if it cannot be traced. The result shares the model's modules."""
    attributes, randomness = set(vars(model)), torch.get_rng_state()
    try:
        graph = _Tracer().trace(model)
    except Exception:  # tracing runs other people's code on stand-ins, so it may raise anything
        graph = None
    constants = set(vars(model)) - attributes  # tensors made while tracing, perhaps at random
    for name in constants:
        delattr(model, name)
    torch.set_rng_state(randomness)
    if graph is None or constants:
        return None
    modules = {
        node: model.get_submodule(node.target) for node in graph.nodes if node.op == "call_module"
    }
    for rule in (_drop_identity, _join_excitation, _join_norm, _replace_layer):
        for node in list(graph.nodes):
            if node in modules and len(node.args) == 1 and not node.kwargs:
                rule(node, modules)
    for node in graph.nodes:
        if node.target is torch.conv2d:
            node.target = conv2d
    return fx.GraphModule(model, graph)


# The rules. Each looks at one call of a module, and takes from `modules` those that it replaces.

Modules = dict[fx.Node, Any]


def _replace(nodes: list[fx.Node], modules: Modules, function: Any, *arguments: Any) -> None:
    """One call in place of a chain of nodes. A node among the arguments stands for its module."""
    graph = nodes[-1].graph
    with graph.inserting_before(nodes[-1]):
        given = [graph.get_attr(str(a.target)) if a in nodes else a for a in arguments]
        nodes[-1].replace_all_uses_with(graph.call_function(function, tuple(given)))
    for node in reversed(nodes):
        graph.erase_node(node)
        modules.pop(node, None)


def _only_user(node: fx.Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _activation(module: Any) -> str | None:
    usual = getattr(module, "approximate", "none") == "none"
    return _ACTIVATIONS.get(type(module).__name__) if usual else None


def _drop_identity(node: Any, modules: Modules) -> None:
    if type(modules[node]) is nn.Identity:
        node.replace_all_uses_with(node.args[0])
        node.graph.erase_node(node)
        del modules[node]


def _join_excitation(node: Any, modules: Modules) -> None:
    """x · layers(x.mean((2, 3), keepdim=True))"""
    mean = node.args[0]
    is_mean = getattr(mean, "target", None) == "mean" and mean.args[1:] == ((2, 3),)
    if not (is_mean and mean.kwargs == {"keepdim": True} and _only_user(mean) is node):
        return
    layers = [node]
    while (user := _only_user(layers[-1])) in modules and len(user.all_input_nodes) == 1:
        layers.append(user)
    if user and user.target is operator.mul and set(user.args) == {mean.args[0], layers[-1]}:
        _replace([mean, *layers, user], modules, _excite, mean.args[0], *layers)


def _join_norm(node: Any, modules: Modules) -> None:
    """Batch norm, with any sum and any activation after it."""
    from timm.layers import BatchNormAct2d

    norm, nodes, residual = modules[node], [node], None
    if type(norm) is BatchNormAct2d and type(norm.drop) is nn.Identity:
        name = _activation(norm.act)
    else:
        name = "none" if type(norm) is nn.BatchNorm2d else None
    if name is None or not norm.affine:
        return
    if name == "none":
        user = _only_user(node)
        if user and user.target is operator.add and len(user.all_input_nodes) == 2:
            (residual,) = set(user.args) - {node}
            nodes, user = [node, user], _only_user(user)
        found = _activation(modules.get(user))
        if found and (residual is None or found == "relu"):
            nodes, name = [*nodes, user], found
    # A convolution makes a new gradient for its input, whereas a sum hands one to both sides.
    user = _only_user(nodes[-1])
    overwrite = user and (user.target is _excite or isinstance(modules.get(user), nn.Conv2d))
    _replace(nodes, modules, _normalise, node.args[0], node, name, residual, bool(overwrite))


def _replace_layer(node: Any, modules: Modules) -> None:
    from timm.layers import Conv2dSame

    kinds = {nn.Conv2d: _convolve, Conv2dSame: _convolve, nn.Linear: _linear, nn.MaxPool2d: _pool}
    _replace([node], modules, kinds.get(type(modules[node]), _plain), node.args[0], node)


# What the graph calls. These take and give maps as (batch, channel, y, x).


def _plain(x: Any, module: Any) -> Any:
    on_one_pixel = type(module) is nn.Conv2d and module.padding == (0, 0) and x.shape[2:] == (1, 1)
    if on_one_pixel and module.weight.shape[1:] == x.shape[1:]:
        return F.linear(x.flatten(1), module.weight.flatten(1), module.bias)[..., None, None]
    with SafeConvolutions():
        return module(x)


def _convolve(x: Tensor, conv: Any) -> Tensor:
    (size, across), stride, sides = conv.kernel_size, conv.stride[0], x.shape[2:]
    square = (across, conv.stride, conv.dilation) == (size, (stride, stride), (1, 1))
    if not square or conv.padding_mode != "zeros" or isinstance(conv.padding, str):
        return _plain(x, conv)
    padding = [2 * each for each in conv.padding]
    if type(conv) is not nn.Conv2d:  # it pads as TensorFlow does
        padding = [max(0, size - (side % stride or stride)) for side in sides]
    height, width = (
        (side + p - size) // stride + 1 for side, p in zip(sides, padding, strict=True)
    )
    sliding = Sliding(size, stride, (padding[0] // 2, padding[1] // 2), (height, width))
    x = op.to_channels_last(x).to(op.native_precision())
    method = convolution.choose_for_backbone(x, len(conv.weight), conv.groups, sliding)
    if method is None:
        return _plain(op.to_channels_first(x), conv)
    return op.to_channels_first(method(x, conv.weight.permute(0, 2, 3, 1).contiguous(), conv.bias))


def _linear(x: Tensor, linear: Any) -> Tensor:
    rows = x.reshape(-1, 1, 1, x.shape[-1]).to(op.native_precision()).contiguous()
    method = convolution.choose_for_backbone(
        rows, len(linear.weight), 1, Sliding(1, 1, (0, 0), (1, 1))
    )
    if method is None:
        return linear(x)
    return method(rows, linear.weight[:, None, None], linear.bias).view(*x.shape[:-1], -1)


def _pool(x: Tensor, pool: Any) -> Tensor:
    size, stride, padding = pool.kernel_size, pool.stride, pool.padding
    square = all(isinstance(each, int) for each in (size, stride, padding)) and pool.dilation == 1
    if not square or size > op.MAX_POOL_KERNEL or pool.ceil_mode or pool.return_indices:
        return pool(x)
    height, width = ((side + 2 * padding - size) // stride + 1 for side in x.shape[2:])
    window = pooling.Window(size, stride, (padding, padding), (height, width))
    return op.to_channels_first(pooling.LrnPool.apply(op.to_channels_last(x), None, window))


def _normalise(x: Tensor, norm: Any, name: str, residual: Tensor | None, overwrite: bool) -> Tensor:
    if not batch_norm.suits(x, norm) or (residual is not None and residual.shape != x.shape):
        x = nn.BatchNorm2d.forward(norm, x)
        return _PLAIN[name](x if residual is None else x + residual)
    x, added = op.to_channels_last(x), None if residual is None else op.to_channels_last(residual)
    out = batch_norm.BatchNorm.apply(x, norm.weight, norm.bias, norm, name, added, overwrite)
    return op.to_channels_first(out)


def _excite(x: Tensor, *layers: Any) -> Tensor:
    @torch.autocast("cpu", enabled=False)  # on so few values, rounding costs more than it saves
    def gate(means: Tensor) -> Tensor:
        values = means[..., None, None]
        for layer in layers:
            values = _plain(values, layer)
        return values.flatten(1).expand_as(means)

    return op.to_channels_first(excitation.excite(op.to_channels_last(x), gate))
