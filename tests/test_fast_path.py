"""The fast path equals the plain modules, and repeats exactly."""

import copy
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from cnn_lab.data.augment import apply_draws, draw
from cnn_lab.fast import accelerate as fast
from cnn_lab.network import Network
from cnn_lab.settings.augment import AugmentSettings
from cnn_lab.settings.model import ModelSettings
from cnn_lab.settings.size import Size
from cnn_lab.system import hardware
from cnn_lab.system.errors import UserError

if not hardware.runs_kernels():
    pytest.skip("the fast path is off on this machine", allow_module_level=True)

from test_kernel_safety import intercept, run_between_guards

from cnn_lab.fast import operations, passes
from cnn_lab.fast.kernels import convolution, dense, fourier, pooling
from cnn_lab.fast.kernels.direct import DirectConv

SEEDS = int(os.environ.get("FAST_PATH_SEEDS", 8))


@pytest.fixture(autouse=True)
def any_size_on_two_threads(monkeypatch):
    monkeypatch.setattr(fast, "MIN_MULTIPLICATIONS", 0)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


def build(blocks, size, batch, normalize="per_image"):
    settings = {"normalize": normalize, "blocks": [*blocks, {"type": "dense"}]}
    settings = ModelSettings.model_validate(settings).model_copy(update={"image_size": size})
    network = Network(settings, classes=5)
    images = torch.randint(256, (batch, *Size.of(size).shape), dtype=torch.uint8)
    network.initialise(images)
    with torch.no_grad():
        for parameter in network.parameters():
            if parameter.dim() == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    return network, images


def outcome(network, images, accelerated, bf16=False):
    """The logits, gradients, buffers and next random number of one step on a copy."""
    network = copy.deepcopy(network)
    torch.manual_seed(1)
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        logits = fast.accelerate(network, accelerated).forward(images).float()
    (logits * torch.randn_like(logits)).sum().backward()
    grads = {name: p.grad for name, p in network.named_parameters() if p.grad is not None}
    return {
        "logits": logits.detach(),
        "random": torch.rand(1),
        **grads,
        **dict(network.named_buffers()),
    }


def error(got, expected, floor=0.0):
    return ((got.double() - expected.double()).norm() / (expected.double().norm() + floor)).item()


def assert_same(network, images):
    got, expected = outcome(network, images, True), outcome(network, images, False)
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        # The floor is for gradients that are zero but for rounding, as of a bias before a norm.
        assert error(got[name], value, floor=1) < 1e-3, name


def assert_as_near_in_bf16(network, images):
    exact = outcome(network, images, False)
    ours, torchs = (outcome(network, images, on, bf16=True) for on in (True, False))
    for name, value in exact.items():
        assert error(ours[name], value, 1) <= 2 * error(torchs[name], value, 1) + 0.01, name


def random_blocks(rng, count):
    def activation():
        return rng.choice(["relu", "relu", "leaky_relu", "gelu", "silu", "tanh", "none"])

    def conv():
        return {
            "type": "conv",
            "channels": rng.choice([1, 5, 16, 23, 40]),
            "kernel": rng.choice([1, 2, 3, 3, 5]),
            "stride": rng.choice([1, 1, 1, 1, 2]),
            "padding": rng.choice(["same", "same", "valid"]),
            "bias": rng.random() < 0.7,
            "batch_norm": rng.random() < 0.3,
            "activation": activation(),
            "lr_scale": rng.choice([0, 1, 1, 1]),
        }

    def other():
        pool = {
            "kernel": rng.randint(1, 4),
            "stride": rng.randint(1, 3),
            "padding": rng.choice(["same", "valid"]),
        }
        return rng.choice(
            [
                {"type": "max_pool", **pool},
                {"type": "max_pool"},
                {"type": "avg_pool"},
                {"type": "lrn", "radius": rng.randint(1, 9), "alpha": 0.3, "bias": 2.0},
                {"type": "lrn", "beta": rng.choice([0.5, 0.75])},
                {"type": "batch_norm", "scale": rng.random() < 0.5, "activation": activation()},
                {"type": "activation", "activation": activation()},
                {
                    "type": "residual",
                    "blocks": [conv() | {"padding": "same"}],
                    "activation": activation(),
                },
                {"type": "repeat", "times": 2, "blocks": [conv()]},
            ]
        )

    return [block for _ in range(count) for block in (conv(), other())]


def random_network(rng):
    while True:
        blocks = random_blocks(rng, 2) + rng.choice([[], [{"type": "global_pool", "mode": "max"}]])
        try:
            normalize = rng.choice(["per_image", "dataset", "none"])
            size = rng.randint(9, 23), rng.randint(9, 23)
            network, images = build(blocks, size, rng.choice([1, 4, 7]), normalize)
        except UserError:  # a window outgrew its map
            continue
        if all(
            min(block.in_shape[1:], default=0) > 2 for block in list(network.leaves().values())[:-1]
        ):
            return network, images


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_networks_equal_their_plain_modules(seed, monkeypatch):
    intercept(monkeypatch, run_between_guards)
    rng = random.Random(seed)
    network, images = random_network(rng)
    network.train(seed % 4 > 0)
    assert_same(network, images if seed % 3 else images * 0.7)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_each_convolution_equals_torch(seed):
    rng = random.Random(seed)
    size, in_size = rng.randint(1, 6), (rng.randint(6, 19), rng.randint(6, 19))
    depth, channels = (rng.choice([1, 3, 16, 19, 70]) for _ in "io")
    before, after = rng.choice([(0, 0), ((size - 1) // 2, size // 2)])
    out_size = tuple(side + before + after - size + 1 for side in in_size)
    geometry = pooling.Geometry(size, out_size, before)
    tiling = rng.choice(list(fourier.tilings(geometry)))
    dtype, tolerance = (torch.bfloat16, 0.01) if seed % 2 else (torch.float32, 1e-5)
    x = torch.randn(rng.randint(1, 5), *in_size, depth).to(dtype).requires_grad_()
    filters = torch.randn(channels, size, size, depth, requires_grad=True)
    bias = torch.randn(channels, requires_grad=True)
    grad = torch.randn(len(x), *out_size, channels).to(dtype)

    def with_gradients(out):
        return out, *torch.autograd.grad(out, (x, filters, bias), grad.to(out.dtype))

    padded = F.pad(x.float().permute(0, 3, 1, 2), (before, after) * 2)
    expected = with_gradients(
        F.conv2d(padded, filters.permute(0, 3, 1, 2), bias).permute(0, 2, 3, 1)
    )
    arguments = x, filters, bias, geometry
    for out in DirectConv.apply(*arguments), fourier.FourierConv.apply(tiling, *arguments):
        assert max(map(error, with_gradients(out), expected)) < tolerance


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_first_convolution_learns_from_its_pools_winners(seed, monkeypatch):
    intercept(monkeypatch, run_between_guards)
    monkeypatch.setattr(convolution, "choose", lambda *_: DirectConv.apply)
    rng = random.Random(seed)
    conv = {"type": "conv", "channels": rng.choice([3, 16, 21]), "kernel": rng.randint(1, 5)}
    pool = {"type": "max_pool", "kernel": rng.randint(2, 5), "stride": rng.randint(2, 3)}
    blocks = [block | {"padding": rng.choice(["same", "valid"])} for block in (conv, pool)]
    assert_same(*build(blocks, (rng.randint(9, 20), rng.randint(9, 20)), 4))


def test_a_winner_is_found_past_the_integers_that_a_float_holds():
    x, filters = torch.zeros(1, 2500, 2500, 3), torch.ones(1, 1, 1, 3, requires_grad=True)
    x[0, -1, -1] = torch.tensor([1.0, 2.0, 3.0])
    geometry = pooling.Geometry(1, (2500, 2500), 0, pooling.Window(2, 2, (0, 0), (1250, 1250)))
    x[0, -1, -4] = x[0, -1, -1]
    DirectConv.apply(x, filters, None, geometry).sum().backward()
    assert filters.grad.flatten().tolist() == [2, 4, 6]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_pooling_breaks_ties_and_passes_nan_as_torch_does(seed):
    rng = random.Random(seed)
    pool = {"type": "max_pool", "kernel": rng.randint(2, 5), "stride": rng.randint(1, 3)}
    size = rng.randint(5, 12), rng.randint(5, 12)
    network, _ = build([pool | {"padding": rng.choice(["same", "valid"])}], size, 1)
    block = network.blocks[0]
    x = torch.randint(-1, 2, (3, *block.in_shape[1:], 19)).float()
    x[0, 1, 2, 0], x[1, :, :, 1], x[2, 3, 3, 2] = torch.nan, -torch.inf, torch.inf
    x = x.to(torch.bfloat16 if seed % 2 else torch.float32).requires_grad_()
    window = pooling.Window(block.kernel, block.stride, block.sliding.before, block.sliding.out)
    got, expected = (
        pooling.LrnPool.apply(x, None, window),
        block(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1),
    )
    grad = torch.randint_like(got, 4)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(*(torch.autograd.grad(out, x, grad)[0] for out in (got, expected)))


@pytest.mark.parametrize(("batch", "units"), [(9, 176), (34, 240)])
def test_a_large_dense_layer_equals_torchs(batch, units):
    assert dense.suits(batch, units, 3136, torch.float32)
    blocks = [{"type": "conv", "channels": 64}, {"type": "dense", "units": units}]
    network, images = build([block | {"activation": "gelu"} for block in blocks], 7, batch)
    assert_same(network, images)
    assert_as_near_in_bf16(network, images)


@pytest.mark.parametrize("radius", [5, 7, 8])
def test_lrn_reaches_past_the_next_vector(radius):
    lrn = {"type": "lrn", "radius": radius, "alpha": 0.3}
    assert_same(*build([{"type": "conv", "channels": 19, "stride": 2}, lrn], 3, 2))


MIXED = [
    {"type": "conv", "channels": 16},
    {"type": "max_pool", "kernel": 3, "stride": 2},
    {"type": "lrn", "alpha": 0.1},
    {"type": "conv", "channels": 48, "kernel": 5, "activation": "none"},
    {"type": "max_pool", "padding": "valid"},
    {"type": "batch_norm", "activation": "gelu"},
]


def test_bf16_is_as_near_to_fp32_as_torchs_is():
    assert_as_near_in_bf16(*build(MIXED, 14, 24))


@pytest.mark.parametrize("threads", [1, 3])
def test_a_step_repeats_bit_for_bit_on_any_number_of_threads(threads):
    torch.set_num_threads(threads)
    network, images = build(MIXED, 14, 24)
    assert_same(network, images)
    for bf16 in (False, True):
        first, second = (outcome(network, images, True, bf16) for _ in range(2))
        assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("bf16", [False, True])
def test_nan_reaches_the_logits_of_its_image_or_of_all(bf16):
    network, images = build(MIXED, 14, 24)
    forward, images = fast.accelerate(network.eval()).forward, images.float()
    images[5, 3, 3, 0] = torch.nan
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        assert forward(images).isnan().any(1).nonzero().tolist() == [[5]]
        network.blocks[0].weight[0, 0, 0, 0] = torch.nan
        assert forward(images).isnan().all()


def test_a_flat_image_and_a_large_mean_lose_no_accuracy():
    network, images = build(MIXED, 14, 24)
    images[0] = 255
    with torch.no_grad():
        network.blocks[3].bias += 100
        assert error(fast.accelerate(network).forward(images), network(images)) < 1e-3


def test_unusual_calls_go_to_the_plain_modules():
    network, images = build([{"type": "conv", "channels": 8}, {"type": "global_pool"}], 8, 4)
    forward = fast.accelerate(network).forward
    for odd in (images.repeat(1, 2, 3, 1), images[:0], images.double()):
        assert torch.equal(forward(odd), network(odd))
    pixels = images.float().requires_grad_()
    assert torch.autograd.grad(forward(pixels).sum(), pixels)[0].any()


def test_a_hook_or_a_replaced_block_takes_effect():
    network, images = build(MIXED, 14, 8)
    forward = fast.accelerate(network).forward
    with network.blocks[0].register_forward_hook(lambda block, x, out: -out):
        assert torch.equal(forward(images), network(images))
    assert not torch.equal(forward(images), network(images))  # fast again
    network.blocks[2] = torch.nn.Identity()
    assert torch.equal(forward(images), network(images))


@pytest.mark.filterwarnings("ignore")
def test_tracing_and_exporting_see_the_plain_modules():
    network, images = build(MIXED, 14, 8)
    holder = torch.nn.ModuleList([network.eval()])
    holder.forward = fast.accelerate(network).forward
    copies = [torch.export.export(holder, (images,)).module()]
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none
        copies.append(torch.jit.trace(holder, images))
    for traced in copies:
        torch.testing.assert_close(traced(255 - images), network(255 - images))


def test_another_default_device_is_ignored():
    network, images = build(MIXED, 14, 24)
    with torch.device("meta"):
        logits = fast.accelerate(network).forward(images)
    assert error(logits, network(images)) < 1e-4


def test_second_derivatives_are_refused():
    network, images = build(MIXED, 14, 8)
    loss = fast.accelerate(network).forward(images).square().sum()
    with pytest.raises(UserError, match="fast_kernels=false"):
        torch.autograd.grad(loss, network.blocks[0].weight, create_graph=True)


@pytest.mark.parametrize(("name", "value"), [("momentum", None), ("track_running_stats", False)])
def test_batch_norm_follows_what_lightnings_callbacks_set(name, value):
    network, images = build(MIXED, 14, 8)
    setattr(network.blocks[5].norm, name, value)
    assert_same(network, images)


def test_a_backward_pass_depends_on_nothing_since_its_forward():
    network, images = build(MIXED, 14, 8)

    def gradient(forward):
        torch.set_num_threads(1)
        loss = forward(images).square().sum() + forward(255 - images[:6]).sum()
        torch.set_num_threads(3)
        return torch.autograd.grad(loss, network.blocks[0].weight)[0]

    assert error(gradient(fast.accelerate(network).forward), gradient(network)) < 1e-3


def test_python_threads_may_compile_and_run_at_once():
    network, images = build(MIXED, 13, 8)
    batches = [images[:size] for size in (8, 5, 7, 1) * 3]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(fast.accelerate(network.eval()).forward, batches))
    assert max(map(error, results, map(network, batches))) < 1e-4


def test_a_module_that_changes_its_shape_is_refused():
    network, images = build([{"type": "module", "path": "torch.nn.Identity"}, *MIXED], 14, 24)
    network.blocks[0].module = torch.nn.Upsample(scale_factor=2)
    with pytest.raises(UserError, match="fast_kernels=false"):
        fast.accelerate(network).forward(images)


def test_kernels_run_where_nothing_can_be_cached(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CNN_LAB_HOME", str(tmp_path / "file"))
    assert_same(*build([{"type": "max_pool"}], 37, 2))


def test_the_kernels_for_avx2(tmp_path):
    if hardware.vector_set() != "AVX512":
        pytest.skip("this CPU has only one set of kernels")
    options = ["-q", "-k", "torch", "--basetemp", tmp_path / "inner"]
    command = [sys.executable, "-m", "pytest", __file__, *options]
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "avx2", "FAST_PATH_SEEDS": "2"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("shape", [(19, 19, 7), (2501,)])
@pytest.mark.parametrize("rate", [0, 0.01, 0.5, 0.9, 0.9999999])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(shape, rate):
    block = build([{"type": "dropout", "rate": rate}], 4, 1)[0].blocks[0]
    dropout, ones = operations.Dropout(block), torch.ones(101, *shape)
    torch.manual_seed(0)
    out = dropout(ones)
    dropped = (out == 0).flatten().float()
    assert dropped.mean() == pytest.approx(rate, abs=0.004)
    for gap in (1, 2, 3, 4):  # neighbours come from one random number
        assert (dropped[gap:] * dropped[:-gap]).mean() == pytest.approx(rate**2, abs=0.005)
    assert out.max() == pytest.approx(min(1 / (1 - rate), 2**16), rel=1e-3)
    torch.manual_seed(0)
    assert torch.equal(dropout(ones), out)
    block.eval()
    assert torch.equal(dropout(ones), ones)


def test_the_passes_join_neighbours():
    network, _ = build([MIXED[0] | {"batch_norm": True}, *MIXED[2:]], 14, 1)
    _, conv, norm, lrn, pooled, last_norm, *_ = passes.rewrite(network).operations
    assert (conv.window, norm.activation, lrn.response.activation) == (None, "relu", "none")
    assert (pooled.window.kernel, last_norm.activation) == (2, "gelu")


def test_off_means_off():
    network, _ = build([*MIXED, {"type": "dropout"}], 14, 1)
    backend = fast.accelerate(network, enabled=False)
    assert (backend.forward, backend.augment) == (network, apply_draws)
    assert type(backend.adam(network.parameters())) is torch.optim.Adam


@pytest.mark.parametrize("seed", range(SEEDS))
def test_augmentation_equals_torchs(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    every = {"flip": True, "shift": 5, "crop": 0.3, "cutout": 0.4, "mixup": 1, "cutmix": 1}
    chosen = {key: value for key, value in every.items() if rng.random() < 0.7}
    settings = AugmentSettings(**chosen, colour=0.4 * (seed % 2))
    size = rng.choice([1, 5, 16, 33]), rng.choice([1, 7, 16, 32, 45])
    network, images = build([], size, rng.randint(1, 9))
    rows = np.arange(len(images))
    given = images, torch.from_numpy(rows), draw(images.numpy(), rows, settings, numbers, 0), 9
    ours, torchs = fast.accelerate(network).augment(*given), apply_draws(*given)
    assert all(map(torch.equal, ours, torchs))
