"""A kernel stays inside its tensors, and refuses those that it was not written for."""

import re

import numpy as np
import pytest
import torch

from cnn_lab.data.augment import draw
from cnn_lab.settings.augment import AugmentSettings
from cnn_lab.system import hardware

if not hardware.runs_kernels():
    pytest.skip("the fast path is off on this machine", allow_module_level=True)

from cnn_lab.fast.kernels import (
    augment,
    batch_norm,
    compiler,
    dense,
    depthwise,
    direct,
    excitation,
    fourier,
    matmul,
    pixels,
    pooling,
    products,
    tiles,
    vectors,
)
from cnn_lab.fast.kernels.lrn import Response

MODULES = (augment, batch_norm, dense, direct, fourier, pixels, pooling, products)
MODULES += (depthwise, excitation, matmul, tiles)
KERNELS = [
    (module, name)
    for module in MODULES
    for name, value in vars(module).items()
    if name.startswith("_") and hasattr(value, "__wrapped__")
]
GUARD, PATTERN = 4096, 0xFF  # as a float the pattern is NaN, so reading it shows too


def from_winners(x, geometry):
    """Called by hand, as CPUs with wide vectors never choose it."""
    grad, winners = torch.ones(3, 2, 2, 5), torch.randint(4, (3, 2, 2, 5), dtype=torch.uint8)
    parts = torch.zeros(torch.get_num_threads(), 5, 2, max(8, vectors.LANES))
    with torch.no_grad():
        direct._backward_from_winners(x.float(), grad, winners, parts, g=geometry)
    return parts


def use_every_kernel(dtype):
    """Forward and backward, with sizes that end in the middle of a vector."""
    torch.manual_seed(0)
    images = torch.randint(256, (3, 5, 4, 3), dtype=torch.uint8)
    rows, settings = np.arange(3), AugmentSettings(crop=0.3, colour=0.4, mixup=1)
    draws = draw(images.numpy(), rows, settings, np.random.default_rng(0), 0)
    mixed, _ = augment.augment(images, torch.from_numpy(rows), draws, 3)
    x = pixels.standardise(mixed, torch.rand(2, 3) / 100, dtype).requires_grad_()
    filters, bias = torch.randn(5, 2, 2, 3).requires_grad_(), torch.randn(5).requires_grad_()
    flat = torch.randn(2, dense.STRIP).to(dtype if products.paired(dtype) else torch.float32)
    weight = torch.randn(vectors.LANES, dense.STRIP).requires_grad_()
    geometry = pooling.Geometry(2, (4, 3), 0, pooling.Window(2, 2, (0, 0), (2, 2)))
    norm = torch.nn.BatchNorm2d(3)
    wide = torch.cat([x, x], 3).to(flat.dtype).repeat(2, 1, 1, 1)
    square = torch.randn(10, 3, 3, 6).requires_grad_()
    same, strided = tiles.Sliding(3, 1, (1, 1), (5, 4)), tiles.Sliding(3, 2, (1, 0), (3, 2))
    outputs = [
        tiles.TiledConv.apply(wide, square, None, tiles.winograd(same, 3)),
        tiles.TiledConv.apply(wide, square, square[:, 0, 0, 0] + 1, tiles.patches(strided)),
        depthwise.DepthwiseConv.apply(wide, square[0].permute(2, 0, 1)[..., None], None, strided),
        excitation.excite(x, torch.sigmoid),
        direct.DirectConv.apply(x, filters, bias, geometry),
        from_winners(x.detach(), geometry),
        fourier.FourierConv.apply(next(fourier.tilings(geometry)), x, filters, bias, geometry),
        pooling.LrnPool.apply(x, Response("relu", 1, 1.0, 0.1), geometry.window),
        batch_norm.BatchNorm.apply(x, norm.weight, norm.bias, norm, "relu", x),
        dense.Dense.apply(flat.requires_grad_(), weight),
    ]
    total = sum(output.float().square().sum() for output in outputs)
    return [*outputs, *torch.autograd.grad(total, (x, filters, bias, flat, weight, square))]


def intercept(patch, before):
    """Have `before(kernel, arguments, constants)` run in place of each kernel."""
    for module, name in KERNELS:
        kernel = getattr(module, name)
        patch.setattr(module, name, lambda *a, kernel=kernel, **c: before(kernel, a, c))


def run_between_guards(kernel, arguments, constants):
    arguments, buffers = list(arguments), []
    for place, tensor in enumerate(arguments):
        if isinstance(tensor, torch.Tensor):
            buffer = torch.full((tensor.nbytes + 2 * GUARD,), PATTERN, dtype=torch.uint8)
            inside = buffer[GUARD:-GUARD].view(tensor.dtype).view(tensor.shape)
            arguments[place] = inside.copy_(tensor)
            buffers.append((buffer, inside, tensor))
    kernel(*arguments, **constants)
    for buffer, inside, tensor in buffers:
        assert (buffer[:GUARD] == PATTERN).all() and (buffer[-GUARD:] == PATTERN).all(), kernel
        tensor.data.copy_(inside)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_kernel_reaches_past_its_tensors(monkeypatch, dtype):
    expected = use_every_kernel(dtype)
    intercept(monkeypatch, run_between_guards)
    torch.testing.assert_close(use_every_kernel(dtype), expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def calls():
    """The first call of each kernel."""
    found = {}

    def record(kernel, arguments, constants):
        found.setdefault(kernel, (arguments, constants))
        kernel(*arguments, **constants)

    with pytest.MonkeyPatch.context() as patch:
        intercept(patch, record)
        use_every_kernel(torch.float32)
    return found


@pytest.mark.parametrize(("module", "name"), KERNELS, ids=lambda x: getattr(x, "__name__", x))
@torch.no_grad()
def test_a_wrong_tensor_is_refused(calls, module, name):
    kernel = getattr(module, name)
    arguments, constants = calls[kernel]
    places = [place for place, each in enumerate(arguments) if isinstance(each, torch.Tensor)]
    for place in places:
        tensor = arguments[place]
        wrong = [tensor.to("meta"), tensor.double(), torch.stack([tensor] * 2, -1)[..., 0]]
        if place or name not in ("_moments", "_analyse"):  # their results suit a smaller batch
            wrong.append(tensor[:0])
        if place == places[-1]:  # each other shape is compiled anew, so only one is tried
            wrong.append(torch.cat([tensor, tensor], -1))
        for each in wrong:
            with pytest.raises(ValueError, match="cannot take these tensors"):
                kernel(*arguments[:place], each, *arguments[place + 1 :], **constants)


def test_a_value_has_no_truth_while_a_kernel_is_written():
    with pytest.raises(TypeError, match="where"):
        bool(vectors.THREAD)


@pytest.mark.skipif(not vectors.NEON, reason="reads ARM's instructions")
def test_the_products_stay_in_registers(monkeypatch):
    sources, (machine, *_) = [], compiler._backend()
    monkeypatch.setattr(compiler, "_load", lambda source, name: sources.append((name, source)))
    monkeypatch.setattr(compiler, "run_on_threads", lambda *_: None)
    x, filters = torch.ones(8, 12, 12, 32), torch.ones(32, 3, 3, 32)
    geometry = pooling.Geometry(3, (12, 12), 1)
    direct.DirectConv.apply(x, filters, None, geometry)
    fourier.FourierConv.apply(next(fourier.tilings(geometry)), x, filters, None, geometry)
    dense.Dense.apply(torch.ones(12, 512), torch.ones(64, 512))
    for name in ("_forward", "_multiply", "_by_transposed"):
        listing = machine.emit_assembly(compiler._optimised(dict(sources)[name], machine))
        # Each straight run of instructions. The main loop has the most multiply-adds.
        runs = re.split(r"^\.?LBB|^\tb\.", listing, flags=re.M)
        loop = max(runs, key=lambda run: run.count("\tfml"))
        assert len(re.findall(r"\tfml[as](\.4s|\tv\d+\.4s)", loop)) >= products.TILE, name
        assert "[sp" not in loop and "[x29" not in loop, name
