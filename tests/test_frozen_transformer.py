"""A frozen transformer equals timm's, in floats and in integers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cnn_lab
from cnn_lab.fast.accelerate import accelerate
from cnn_lab.network import Network
from cnn_lab.system import hardware

if not hardware.runs_kernels() or hardware.vector_set() == "NEON":
    pytest.skip("transformers run as plain modules on this machine", allow_module_level=True)

from cnn_lab.fast import transformer
from cnn_lab.fast.kernels import quantised
from cnn_lab.fast.kernels.attention import attention
from cnn_lab.fast.kernels.products import paired

TOLERANCES = {32: 1e-4, 16: 3e-3, 8: 4e-2}
BITS = [bits for bits in TOLERANCES if bits >= quantised.narrowest()]


@pytest.fixture(autouse=True)
def without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def error(got, expected):
    return ((got - expected).norm() / expected.norm()).item()


def backbone(name, size, blocks=2):
    words = [f"model.blocks.backbone.model={name}", f"model.image_size={size}"]
    network = Network(cnn_lab.configure("model=frozen", *words).model, 3).eval()
    del network.blocks[0].module.blocks[blocks:]
    disturb(network)
    return network, torch.randint(256, (3, *network.image_size.shape), dtype=torch.uint8)


def disturb(network):
    for parameter in network.blocks[0].parameters():
        parameter.add_(0.05 * torch.randn_like(parameter))


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("test_vit", 112),
        ("test_vit2", [48, 80]),
        ("test_vit3", 64),
        ("vit_small_patch14_reg4_dinov2", 56),
    ],
)
def test_a_frozen_transformer_equals_timms(name, size):
    network, images = backbone(name, size)
    assert transformer.suits(network.blocks[0])
    exact, rounded = (accelerate(network, stop=1, quantise=on).forward for on in (False, True))
    for _ in range(2):  # the second time, the packed weights are stale
        expected = network(images, stop=1)
        assert error(rounded(images), expected) < TOLERANCES[quantised.narrowest()]
        assert error(exact(images), expected) < TOLERANCES[32]
        disturb(network)


def test_an_image_gets_the_same_features_in_any_batch_and_on_any_threads():
    network, images = backbone("test_vit", 112)
    forward, threads = accelerate(network, stop=1, quantise=True).forward, torch.get_num_threads()
    together = forward(images)
    torch.set_num_threads(3)
    alone = torch.cat([forward(image[None]) for image in images])
    torch.set_num_threads(threads)
    assert torch.equal(alone, together)


def test_an_unusual_transformer_runs_as_timm_wrote_it():
    network, images = backbone("test_vit", 112)
    network.blocks[0].module.blocks[1].mlp.act = nn.Tanh()
    features = accelerate(network, stop=1, quantise=True).forward(images)
    assert error(features, network(images, stop=1)) < 1e-5


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize(
    ("activation", "plain"),
    [("gelu_tanh", nn.GELU("tanh")), ("quick_gelu", lambda x: x * torch.sigmoid(1.702 * x))],
)
def test_two_layers_with_ragged_sizes_and_outliers(bits, activation, plain):
    norm, first, second = nn.LayerNorm(100), nn.Linear(100, 150), nn.Linear(150, 37)
    x, factors = torch.randn(53, 100), torch.randn(37)
    x[::2, 7] *= 300
    x[1], x[3, 3] = 0, torch.nan
    norm.weight.normal_(), norm.bias.normal_(std=0.1)
    guarded = torch.full((55, 37), 7.0)
    residual = 0.01 * torch.randn(53, 37)
    then = quantised.pack(second.weight, second.bias, bits, factors=factors)
    quantised.pack(first.weight, first.bias, bits, norm)(
        x, guarded[1:-1], residual, activation, then
    )
    got, expected = guarded[1:-1], second(plain(first(norm(x)))) * factors + residual
    assert (guarded[[0, -1]] == 7).all()
    assert torch.equal(got.isnan(), expected.isnan())
    assert error(got.nan_to_num(), expected.nan_to_num()) < TOLERANCES[bits]


@pytest.mark.parametrize("bits", BITS)
def test_the_largest_sums_do_not_overflow(bits):
    ones = torch.ones(3, 4096)
    out = quantised.pack(ones, None, bits)(ones, torch.empty(3, 3))
    assert error(out, ones @ ones.T) < TOLERANCES[bits]


@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.float32), (71, torch.bfloat16)])
def test_attention_equals_torchs(tokens, dtype):
    dtype = dtype if paired(dtype) else torch.float32
    qkv = (2 * torch.randn(2, tokens, 3, 2, 80)).to(dtype)
    attention(qkv, out := torch.empty_like(qkv[:, :, 0]), rough=False)
    scale = torch.tensor(2).log().item()
    expected = F.scaled_dot_product_attention(*qkv.float().permute(2, 0, 3, 1, 4), scale=scale)
    assert error(out.float(), expected.transpose(1, 2)) < 0.01


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("sign", [1, -1])
def test_rows_that_the_rotation_makes_flat_do_not_overflow(bits, sign):
    """Every rotated value is then as large as its integer allows."""
    rows = torch.eye(128)[:40]
    assert (
        error(
            quantised.pack(sign * rows, None, bits)(rows, torch.empty(40, 40)), sign * rows @ rows.T
        )
        < 0.04
    )
