"""The settings of each kind of block."""

from typing import Annotated, Any, Literal

from pydantic import Field

from cnn_lab.settings.base import (
    AbsolutePath,
    Count,
    Fraction,
    NonNegative,
    Number,
    Positive,
    Section,
)

ActivationName = Literal["relu", "leaky_relu", "gelu", "silu", "elu", "tanh", "sigmoid", "none"]
Padding = Literal["same", "valid"]
Width = Annotated[Count, Field(le=1_000_000)]
Window = Annotated[Count, Field(le=1024)]


class BlockSettings(Section):
    name: str = Field(pattern=r"^[\w-]+$")
    """Names the block in overrides, summaries and findings."""
    type: str


class Trainable(BlockSettings):
    lr_scale: NonNegative = 1.0
    """Multiplies the learning rate; 0 freezes the block."""


class Init(Section):
    type: Literal["normal", "identity", "whiten"] = "normal"
    """The first filters copy their input (`identity`) or decorrelate the data (`whiten`)."""
    std: Positive | None = None
    """Deviation of a normal cut at two deviations; He's rule when null."""
    bias: Number = 0.0
    """Where every bias starts."""


class Layer(Trainable):
    """Weights, then an optional batch norm, then the activation."""

    bias: bool = True
    """Whether each output has a learnt offset."""
    batch_norm: bool = False
    """Normalise between the weights and the activation, in place of the bias."""
    activation: ActivationName = "relu"
    init: Init = Field(default_factory=Init)


class Conv(Layer):
    type: Literal["conv"] = "conv"
    channels: Width
    """The number of filters."""
    kernel: Window = 3
    """The side of a filter, in pixels."""
    stride: Window = 1
    """The step between two places of a filter, in pixels."""
    padding: Padding = "same"
    groups: Count | Literal["depthwise"] = 1
    """`depthwise` is one group per input channel."""


class Dense(Layer):
    type: Literal["dense"] = "dense"
    units: Width | None = None
    """Left out on the last block, which gives one output per class."""


class Pool(BlockSettings):
    type: Literal["max_pool", "avg_pool"]
    kernel: Window = 2
    """The side of a window, in pixels."""
    stride: Window | None = None
    """The kernel's size when null."""
    padding: Padding = "same"


class GlobalPool(BlockSettings):
    type: Literal["global_pool"] = "global_pool"
    mode: Literal["avg", "max"] = "avg"


class Lrn(BlockSettings):
    """Local response normalisation, in TensorFlow's terms."""

    type: Literal["lrn"] = "lrn"
    radius: Window = 4
    """Each value is divided by (bias + alpha × the squares within this many channels) ^ beta."""
    bias: Positive = 1.0
    """See `radius`."""
    alpha: NonNegative = 0.001 / 9
    """See `radius`."""
    beta: Positive = 0.75
    """See `radius`."""


class BatchNorm(Trainable):
    type: Literal["batch_norm"] = "batch_norm"
    momentum: Annotated[Positive, Field(le=1)] = 0.1
    """The weight of each new batch in the running statistics."""
    scale: bool = True
    """Whether a factor per channel is learnt beside the bias."""
    activation: ActivationName = "none"


class GroupNorm(Trainable):
    type: Literal["group_norm"] = "group_norm"
    groups: Count = 8
    """The channels are normalised in this many groups."""
    activation: ActivationName = "none"


class Activation(BlockSettings):
    type: Literal["activation"] = "activation"
    activation: ActivationName = "relu"


class Dropout(BlockSettings):
    type: Literal["dropout"] = "dropout"
    rate: Fraction = 0.5
    """The share of values dropped."""


class Residual(BlockSettings):
    type: Literal["residual"] = "residual"
    blocks: list["AnyBlock"] = Field(min_length=1)
    """The blocks inside."""
    activation: ActivationName = "none"
    """Applied after the sum."""


class Repeat(BlockSettings):
    type: Literal["repeat"] = "repeat"
    times: Count
    """Each copy has its own weights."""
    blocks: list["AnyBlock"] = Field(min_length=1)
    """The blocks inside."""


class Pretrained(BlockSettings):
    type: Literal["pretrained"] = "pretrained"
    model: str = Field("resnet18.a1_in1k", pattern=r"^[\w.-]+$")
    """A timm model's name."""
    download: bool = True
    """False starts from random weights."""
    weights: AbsolutePath | None = None
    """A local copy of the model's weights, in place of the download."""
    lr_scale: NonNegative | Literal["auto"] = 1.0
    """0 freezes it. `auto` is 0.15 for a backbone with batch norm, and 0.003 for any other."""


class Module(Trainable):
    type: Literal["module"] = "module"
    path: str = Field(pattern=r"^\w+(\.\w+)+$")
    """The import path of an `nn.Module`, such as `my_layers.Attention`."""
    args: dict[str, Any] = Field(default_factory=dict)
    """For its constructor; `in_channels` or `in_features` is filled in."""


AnyBlock = Annotated[
    Conv
    | Dense
    | Pool
    | GlobalPool
    | Lrn
    | BatchNorm
    | GroupNorm
    | Activation
    | Dropout
    | Residual
    | Repeat
    | Pretrained
    | Module,
    Field(discriminator="type"),
]
