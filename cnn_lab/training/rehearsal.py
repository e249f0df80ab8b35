"""Try a user's own parts on the first batch, to name a faulty one before the run starts."""

import torch
from torch import Tensor

from cnn_lab.data.batches import ImageData
from cnn_lab.monitor.probe import watching
from cnn_lab.network.foreign import Module
from cnn_lab.settings.training import CustomLoss
from cnn_lab.system.own_code import seeded
from cnn_lab.training.module import Classifier
from cnn_lab.training.plan import Plan

IMAGES = 8


def rehearse(classifier: Classifier, plan: Plan) -> None:
    """It changes no weight, statistic or random state."""
    settings, blocks = plan.settings, classifier.network.leaves()
    has_modules = any(isinstance(block, Module) for block in blocks.values())
    if not (has_modules or settings.augment.path or isinstance(settings.loss, CustomLoss)):
        return
    outputs: dict[str, bool] = {}

    def note(name: str, output: Tensor) -> None:
        outputs[name] = bool(output.isfinite().all())

    with seeded(settings.seed):
        images, labels = next(iter(ImageData(settings, plan.dataset).train_dataloader()))
        with watching(blocks.items(), note), torch.no_grad():
            logits = classifier.network.eval()(images[:IMAGES])
        classifier.network.train()
        first = next((blocks[name] for name, finite in outputs.items() if not finite), None)
        if isinstance(first, Module):
            raise first.refuse("gives NaN or infinity for the first training images.")
        if isinstance(settings.loss, CustomLoss):
            logits = torch.randn_like(logits, requires_grad=True)
            (gradient,) = torch.autograd.grad(classifier.loss(logits, labels[:IMAGES]), logits)
            if not gradient.isfinite().all():
                raise classifier.loss.own.refuse("has a gradient of NaN. Look for a root of zero")
