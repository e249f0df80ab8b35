"""The settings of losses, optimisers, schedules and the trainer."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from cnn_lab.settings.base import Count, Fraction, Index, NonNegative, Positive, Section

DEFAULT_EPOCHS = 10


class LossSettings(Section):
    type: str
    label_smoothing: Fraction = 0.0
    """The share of each target that is spread evenly over the answers."""
    class_weights: Literal["balanced"] | None = None
    """`balanced` weighs each image by the rarity of its class."""

    picks_one_class: ClassVar[bool]
    """Whether its probabilities are a softmax over the classes, and not a sigmoid of each."""


class AutoLoss(LossSettings):
    """Stands for the task's own choice, until the data has been read."""

    type: Literal["auto"] = "auto"


class SoftmaxLoss(LossSettings):
    type: Literal["sparse_softmax", "softmax"]
    picks_one_class = True


class SigmoidLoss(LossSettings):
    type: Literal["sigmoid"] = "sigmoid"
    picks_one_class = False


class WeightedLoss(LossSettings):
    type: Literal["weighted"] = "weighted"
    pos_weight: Positive | list[Positive] | dict[str, Positive] | Literal["balanced"] = 3.0
    """How much a missed label costs: `3`, a list `[1,5]`, a mapping `{moon:5}`, or `balanced`."""
    picks_one_class = False


class CustomLoss(LossSettings):
    type: Literal["custom"] = "custom"
    path: str
    """The import path of a function or class of your own, such as `my_losses.focal`."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Further arguments for it."""
    activation: Literal["auto", "softmax", "sigmoid"] = "auto"
    """What turns its logits into probabilities. `auto` is a sigmoid for multi-label data."""

    @property
    def picks_one_class(self) -> bool:  # type: ignore[override]
        return self.activation != "sigmoid"


class OptimizerSettings(Section):
    type: str
    lr: Positive = 0.001
    """The learning rate; with a schedule, its peak."""
    weight_decay: NonNegative = 0.0
    """Joins the gradient in `adam` and `sgd`, and is decoupled in `adamw` and `muon`."""


class Adam(OptimizerSettings):
    type: Literal["adam"] = "adam"
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """How slowly the averages of the gradient and of its square change."""


class AdamW(OptimizerSettings):
    type: Literal["adamw"] = "adamw"
    weight_decay: NonNegative = 0.01
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """How slowly the averages of the gradient and of its square change."""


class Sgd(OptimizerSettings):
    type: Literal["sgd"] = "sgd"
    lr: Positive = 0.01
    momentum: Fraction = 0.9
    """The share of the last update that carries over."""
    nesterov: bool = False
    """Use Nesterov's momentum, which looks a step ahead."""


class Muon(OptimizerSettings):
    type: Literal["muon"] = "muon"
    lr: Positive = 0.02
    momentum: Fraction = 0.9
    """The share of the last update that carries over."""
    sgd_momentum: Fraction = 0.9
    """Biases, norms and the last block take plain Nesterov steps, with this momentum."""
    normalize: bool = False
    """Keep each hidden block's weights at a fixed norm; suits networks with batch norm."""


class Lbfgs(Section):
    """Fits the blocks after the frozen ones on all images at once. One step is a whole fit."""

    type: Literal["lbfgs"] = "lbfgs"
    lr: Positive = 1.0
    """Where each line search starts."""
    weight_decay: NonNegative | None = None
    """The penalty on the weights; `data.cross_validation` chooses it when null."""
    iterations: Annotated[Count, Field(le=10_000)] = 60
    """The most that one step may take."""


class ScheduleSettings(Section):
    type: str
    warmup_steps: Index = 0
    """The rate rises from zero over this many steps."""


class Constant(ScheduleSettings):
    type: Literal["constant"] = "constant"


class Decay(ScheduleSettings):
    type: Literal["cosine", "linear"]
    final: Fraction = 0.0
    """The last rate, as a share of `optimizer.lr`."""


class OneCycle(ScheduleSettings):
    type: Literal["one_cycle"] = "one_cycle"
    peak: Annotated[Fraction, Field(gt=0)] = 0.3
    """The share of the run after which the rate reaches `optimizer.lr`."""


class Step(ScheduleSettings):
    type: Literal["step"] = "step"
    milestones: list[Fraction] = Field(default_factory=lambda: [0.5, 0.75])
    """The shares of the run at which the rate drops."""
    factor: Positive = 0.1
    """Multiplies the rate at each milestone."""


AnyLoss = Annotated[
    SoftmaxLoss | SigmoidLoss | WeightedLoss | CustomLoss | AutoLoss, Field(discriminator="type")
]
AnyOptimizer = Annotated[Adam | AdamW | Sgd | Muon | Lbfgs, Field(discriminator="type")]
AnySchedule = Annotated[Constant | Decay | OneCycle | Step, Field(discriminator="type")]
TestViews = Literal["none", "flip", "flip_shift"]


class TrainerSettings(Section):
    max_epochs: Count | None = None
    """Training ends at the first limit; with neither set, after 10 epochs (1 for `lbfgs`)."""
    max_steps: Count | None = None
    """A step is one update of the weights."""
    metric: Literal["auto", "accuracy", "balanced_accuracy", "f1", "map"] = "auto"
    """Picks the best epoch and ranks runs; [Scores](scores.md#the-metric) says what `auto` is."""
    patience: Count | None = None
    """Stop after this many epochs without a better validation score."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is bf16 where the hardware has it. Final scores are fp32, except in cached blocks."""
    threads: Annotated[Count, Field(le=1024)] | None = None
    """When null, all available cores, or `OMP_NUM_THREADS` if that is fewer."""
    accelerator: Literal["auto", "cpu", "cuda", "gpu", "mps"] = "auto"
    """`auto` is a CUDA device if there is one, else the CPU."""
    devices: Count = 1
    """Processes on each machine, joined by DDP."""
    num_nodes: Count = 1
    """Machines, each started by torchrun or Slurm."""
    fast_kernels: bool = True
    """False runs the plain modules in place of their faster equivalents."""
    cuda_graph: bool = False
    """On an NVIDIA GPU, records a step once and replays it. See [GPU](gpu.md)."""
    accumulate_grad_batches: Count = 1
    """Batches to a step."""
    gradient_clip_val: Positive | None = None
    """The largest norm of all gradients together."""
    ema: Fraction | None = None
    """Score and predict with a moving average of the weights that decays by this much a step."""
    tta: TestViews = "none"
    """Views to average in final scores and predictions: 1, 2 or 6."""
    log_every_n_steps: Count = 20
    """Steps between rows of `metrics.csv`; each epoch adds one."""
    checkpoint_seconds: NonNegative = 45.0
    """The longest stretch of training between checkpoints."""

    @property
    def world_size(self) -> int:
        return self.devices * self.num_nodes


class HealthSettings(Section):
    stop: bool = False
    """End a run as soon as it is clearly broken."""


class SearchSettings(Section):
    trials: Annotated[Count, Field(le=10_000)] | None = None
    """Search the swept values with Optuna, in this many trials."""
    prune: bool = True
    """End hopeless trials between epochs."""
