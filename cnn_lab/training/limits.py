"""Refuse a model that cannot be built, or cannot fit, before any image is decoded for it."""

from cnn_lab.settings import Settings
from cnn_lab.settings.blocks import Module, Pretrained
from cnn_lab.settings.model import walk
from cnn_lab.system.errors import UserError
from cnn_lab.system.process import importing_torch

LARGE_PIXELS = 512**2


def has_large_images(settings: Settings) -> bool:
    return settings.model.image_size != "auto" and settings.model.size.pixels > LARGE_PIXELS


def check_model(settings: Settings, training: bool = True) -> None:
    """The classes are not known yet, so this asks for the least that the model can need."""
    foreign = any(isinstance(block, Module | Pretrained) for block in walk(settings.model.blocks))
    if settings.model.image_size == "auto" or (foreign and not has_large_images(settings)):
        return  # building other people's blocks twice would slow every start
    with importing_torch():
        import torch

        from cnn_lab.data.prepare import listed_for_training
        from cnn_lab.network import Network
    with torch.random.fork_rng(devices=[]):
        network = Network(settings.model, classes=1)
    if not training:
        return
    try:
        network.check_memory(settings.data.batch_size)
    except UserError:
        # A small set may not fill a batch, and validation takes some of it.
        network.check_memory(min(settings.data.batch_size, listed_for_training(settings.data) // 2))
