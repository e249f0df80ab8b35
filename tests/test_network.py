import copy
import math
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import cnn_lab
from cnn_lab.fast.accelerate import accelerate
from cnn_lab.network import Network
from cnn_lab.network.chains import Chain
from cnn_lab.settings.model import ModelSettings
from cnn_lab.settings.training import AdamW
from cnn_lab.system.errors import UserError
from cnn_lab.training.optimizers import build_optimizer


def model(*blocks, **more):
    return ModelSettings.model_validate({"blocks": [*blocks, {"type": "dense"}], **more})


def single(block, shape):
    [module] = Chain(model(block).blocks[:1], shape)
    module.initialise()
    return module


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.sampled_from(["conv", "max_pool", "avg_pool"]),
    st.tuples(st.integers(1, 11), st.integers(1, 11)),
    st.integers(1, 6),
    st.integers(1, 4),
)
def test_same_padding_puts_the_odd_pixel_last(kind, size, kernel, stride):
    block = {"type": kind, "kernel": kernel, "stride": stride}
    block |= {"channels": 3, "activation": "none"} if kind == "conv" else {}
    module, x = single(block, (2, *size)), torch.randn(2, 2, *size)
    totals = [max(0, (math.ceil(side / stride) - 1) * stride + kernel - side) for side in size]
    padding = [each for total in reversed(totals) for each in (total // 2, total - total // 2)]
    padded = F.pad(x, padding, value=math.nan)
    windows = padded.unfold(2, kernel, stride).unfold(3, kernel, stride)
    if kind == "conv":
        expected = torch.einsum("nchwij,ocij->nohw", windows.nan_to_num(0), module.weight)
    elif kind == "max_pool":
        expected = windows.nan_to_num(-math.inf).amax((4, 5))
    else:
        expected = windows.nanmean((4, 5))
    torch.testing.assert_close(module(x), expected)
    assert module.out_shape == expected.shape[1:]


def test_lrn_uses_tensorflows_constants():
    y = single({"type": "lrn"}, (9, 1, 1))(torch.full((1, 9, 1, 1), 30.0)).flatten()
    assert (y[4].item(), y[0].item()) == pytest.approx((18.54, 22.13), abs=0.01)


def test_weights_are_cut_at_two_deviations():
    dense = single({"type": "dense", "units": 100, "init": {"std": 0.01, "bias": 0.1}}, (100,))
    assert 0.019 < dense.weight.abs().max() <= 0.02
    assert dense.bias.tolist() == pytest.approx([0.1] * 100)


def test_a_flat_image_is_standardised_to_zeros():
    flat = torch.full((1, 32, 32, 3), 77, dtype=torch.uint8)
    assert not Network(model(), 2).normalize(flat).any()


def test_whitening_decorrelates_patches():
    block = {"type": "conv", "channels": 24, "kernel": 2, "stride": 2, "activation": "none"}
    network = Network(model(block | {"init": {"type": "whiten"}}, normalize="dataset"), 2)
    torch.manual_seed(0)
    images = (torch.rand(64, 32, 32, 3) * 100 + torch.rand(64, 1, 1, 1) * 150).byte()
    network.initialise(images)
    y = network.leaves()["conv1"](network.normalize(images))[:, ::2].movedim(1, -1).flatten(0, 2)
    torch.testing.assert_close(y.T @ y / len(y), torch.eye(12), atol=0.01, rtol=0)


def test_nested_blocks_are_named_shaped_and_projected():
    conv = {"type": "conv", "channels": 8, "stride": 2, "batch_norm": True}
    depthwise = {"type": "conv", "channels": 8, "groups": "depthwise", "name": "training"}
    residual = {"type": "residual", "blocks": [conv, depthwise, {"type": "group_norm"}]}
    repeat = {"type": "repeat", "times": 2, "blocks": [residual]}
    network = Network(model(repeat, {"type": "global_pool"}, image_size=15), 5)
    images = torch.randint(256, (3, 15, 15, 3), dtype=torch.uint8)
    network.initialise(images)
    leaves = network.leaves()

    assert network(images).shape == (3, 5)
    assert leaves["training.2"].weight.shape == (8, 1, 3, 3)
    assert leaves["residual1_projection.1"].out_shape == leaves["conv1.1"].out_shape == (8, 8, 8)
    assert leaves["conv1.2"].out_shape == (8, 4, 4)


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ([{"type": "dense", "units": 4}, {"type": "conv", "channels": 4}], "conv1.*feature map"),
        ([{"type": "conv", "channels": 4, "kernel": 33, "padding": "valid"}], "conv1.*32×32"),
        ([{"type": "conv", "channels": 4, "groups": 2}], "conv1.*groups"),
        ([{"type": "group_norm"}], "group_norm1.*divide"),
        ([{"type": "dense"}], "dense1.units is missing"),
        ([{"type": "lrn", "name": "a"}, {"type": "lrn", "name": "a"}], "two blocks are named a"),
        (
            [{"type": "conv", "channels": 10**5}, {"type": "dense", "units": 10**6}],
            "dense1.*memory",
        ),
        ([{"type": "repeat", "times": 10**9, "blocks": [{"type": "lrn"}]}], "over 2,000 blocks"),
        ([{"type": "module", "path": "nowhere.Net"}], "module1.*nowhere"),
    ],
)
def test_impossible_models_are_refused_by_block(blocks, message):
    with pytest.raises(UserError, match=message):
        Network(model(*blocks), 2)


def test_nesting_and_activations_have_limits():
    block = {"type": "lrn"}
    for _ in range(20):
        block = {"type": "residual", "blocks": [block]}
    with pytest.raises(UserError, match="nests more than 16"):
        model(block)
    wide = model({"type": "conv", "channels": 4096}, {"type": "global_pool"}, image_size=512)
    with pytest.raises(UserError, match=r"data\.batch_size"):
        Network(wide, 2).check_memory(batch_size=10_000)


def test_global_pooling_keeps_gradients_channels_last():
    x = torch.ones(2, 3, 4, 4).to(memory_format=torch.channels_last).requires_grad_()
    pooled = single({"type": "global_pool"}, (3, 4, 4))(x)
    [gradient] = torch.autograd.grad(pooled, x, torch.ones(2, 3))
    assert gradient.stride(1) == 1


def test_the_head_turns_the_features_into_the_logits():
    network = Network(model({"type": "conv", "channels": 4}, image_size=6), 3)
    images = torch.randint(256, (5, 6, 6, 3), dtype=torch.uint8)
    network.initialise(images)
    features = network.features(images)
    assert features.shape == (5, 6 * 6 * 4)
    torch.testing.assert_close(network.head(features), network.blocks(network.normalize(images)))


FROZEN = {"type": "conv", "channels": 4, "stride": 2, "batch_norm": True, "lr_scale": 0}


def changed_by_a_step(*blocks):
    """The names of the blocks whose weights or statistics one step of training changes."""
    torch.manual_seed(0)
    network = Network(model(*blocks, image_size=8), 3)
    images = torch.randint(256, (4, 8, 8, 3), dtype=torch.uint8)
    network.initialise(images)
    before = copy.deepcopy(network).leaves()
    optimizer = build_optimizer(AdamW(), network.train(), accelerate(network))
    optimizer.step(lambda: network(images).square().sum().backward())
    return {
        name
        for name, block in network.leaves().items()
        if not all(map(torch.equal, *(b.state_dict().values() for b in (block, before[name]))))
    }


@pytest.mark.parametrize(
    ("inside", "changed"),
    [
        ([FROZEN, {"type": "batch_norm", "lr_scale": 0}], set()),
        ([FROZEN, {"type": "residual", "blocks": [{"type": "max_pool"}]}], set()),
        ([FROZEN, {"type": "batch_norm"}], {"batch_norm1", "r_projection"}),
        ([{"type": "max_pool"}], {"r_projection"}),
    ],
)
def test_a_residual_of_frozen_blocks_is_frozen_whole(inside, changed):
    residual = {"type": "residual", "name": "r", "blocks": inside}
    assert changed_by_a_step(residual) == changed | {"dense1"}


def test_a_block_may_have_the_name_of_a_projection():
    conv = {"type": "conv", "channels": 4, "name": "r_projection"}
    residual = {"type": "residual", "name": "r", "blocks": [conv]}
    assert changed_by_a_step(residual) == {"r_projection", "_r_projection", "dense1"}


def test_a_model_too_large_to_train_can_still_be_built_to_predict(monkeypatch):
    settings = model({"type": "dense", "units": 100})  # 1.2 MB of weights
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=2_000_000))
    network = Network(settings, 2)
    with pytest.raises(UserError, match="needs at least"):
        network.check_memory(batch_size=1)


@pytest.mark.parametrize("depth", [17, 70, 200])
def test_any_depth_of_nesting_gets_the_limits_message(depth, tmp_path):
    nest = "{type: residual, blocks: [" * depth + "{type: lrn}" + "]}" * depth
    blocks = f"[{nest}, {{type: dense}}]"
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "deep.yaml").write_text(f"blocks: {blocks}")
    for word in (f"model.blocks={blocks}", "model=deep"):
        with pytest.raises(UserError, match="nests more than 16 deep") as refusal:
            cnn_lab.configure(word, config_dir=tmp_path)
        assert len(str(refusal.value)) < 300
