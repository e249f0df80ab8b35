"""A run's best weights, ready to score and predict in fp32. It needs only the run folder."""

import numpy as np
import torch
from torch import Tensor

from cnn_lab.data.dataset import Dataset
from cnn_lab.data.module import take
from cnn_lab.runs import RunFolder, Scores, SplitName
from cnn_lab.training import checkpoints
from cnn_lab.training.module import Classifier
from cnn_lab.training.scores import score

BATCH_PIXELS = 2**18


class Model:
    def __init__(self, classifier: Classifier) -> None:
        self.classifier = classifier.eval()
        self.settings = classifier.settings
        self.classes = classifier.classes
        self.batch_size = max(1, min(256, BATCH_PIXELS // self.settings.model.image_size**2))

    @classmethod
    def open(cls, run: RunFolder, trust_code: bool = False) -> "Model":
        settings, result = run.read_settings(trust_code), run.result
        checkpoint = checkpoints.read_best(run)
        with torch.random.fork_rng(devices=[]):
            classifier = Classifier(settings, result.classes, result.metric == "map")
        checkpoints.load_weights(classifier, checkpoint, run)
        return cls(classifier.to("cuda" if torch.cuda.is_available() else "cpu"))

    @torch.no_grad()
    def logits(self, images: Tensor) -> Tensor:
        """For uint8 images (batch, side, side, 3), with the run's test-time augmentation."""
        return self.classifier.final_logits(images.to(self.classifier.device)).cpu()

    def evaluate(self, dataset: Dataset, split: SplitName) -> tuple[Scores, Tensor]:
        """The scores and logits of a split that is not empty."""
        rows, device = dataset.splits[split], self.classifier.device
        batches = np.split(rows, range(self.batch_size, len(rows), self.batch_size))
        logits = torch.cat([self.logits(take(dataset, batch)[0]) for batch in batches])
        labels = torch.from_numpy(dataset.labels[rows])
        return score(self.classifier.loss, logits.to(device), labels.to(device)), logits
