"""`blocks.jsonl`: what was measured in each block, at some of the steps."""

from pydantic import BaseModel


class Distribution(BaseModel):
    rms: float | None
    """None where some value is not finite."""
    percentiles: list[float]
    """The 0th, 7th, 16th, 31st, 50th, 69th, 84th, 93rd and 100th of the finite values."""


class BlockMeasurement(BaseModel):
    sparsity: float
    """The share of outputs that are zero."""
    dead: float | None = None
    """After a ReLU, the share of units or channels that were zero for every probe image."""
    activations: Distribution
    weights: Distribution | None = None
    biases: Distribution | None = None
    gradients: Distribution | None = None


class Measurement(BaseModel):
    """One line of `blocks.jsonl`."""

    step: int
    blocks: dict[str, BlockMeasurement]
