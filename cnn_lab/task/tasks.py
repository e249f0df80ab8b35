"""The two tasks. Labels are class indices in one, and rows of 0 and 1 in the other."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from cnn_lab.settings.training import AnyLoss, AutoLoss, SoftmaxLoss, WeightedLoss
from cnn_lab.system.errors import UserError
from cnn_lab.task.metrics import METRICS, Answers, Tally, finite

UNEVEN = 10  # the largest class over the smallest, from which accuracy hides the rare ones


@dataclass(frozen=True)
class Task(ABC):
    classes: list[str]
    metric: str
    """The one of `metrics` that picks the best epoch and ranks runs."""

    multi_label: ClassVar[bool]
    metrics: ClassVar[tuple[str, ...]]
    """What is scored. The first is the usual `metric`."""
    counts_accuracy: ClassVar[bool]
    """Whether accuracy is also counted on the training batches."""

    def ranked_by(self, metric: str, counts: np.ndarray) -> Self:
        """With `trainer.metric`, for data that has `counts` images in each class."""
        if metric == "auto":
            uneven = counts.max() >= UNEVEN * counts[counts > 0].min(initial=counts.max())
            balanced = uneven and "balanced_accuracy" in self.metrics
            metric = "balanced_accuracy" if balanced else self.metrics[0]
        if metric not in self.metrics:
            kind = "multi-label" if self.multi_label else "single-label"
            raise UserError(
                f"trainer.metric={metric} does not suit {kind} data. "
                f"Choose from: {', '.join(self.metrics)}."
            )
        return replace(self, metric=metric)

    @abstractmethod
    def encode(self, indices: Sequence[Sequence[int]]) -> np.ndarray:
        """The labels of images, from each one's class indices."""

    @abstractmethod
    def names(self, label: Any) -> tuple[str, ...]:
        """The classes in one image's label."""

    @abstractmethod
    def counts(self, labels: np.ndarray) -> np.ndarray:
        """The number of images in each class."""

    @abstractmethod
    def strata(self, labels: np.ndarray) -> np.ndarray:
        """For each image, the number of the group whose share a split must keep."""

    @abstractmethod
    def constant_answer(self, labels: np.ndarray) -> np.ndarray:
        """The logits that score best if every image is given them."""

    @abstractmethod
    def check_loss(self, loss: AnyLoss) -> None:
        """Refuse a loss that cannot learn this task."""

    @abstractmethod
    def choose_loss(self, given: AutoLoss) -> AnyLoss:
        """The loss that `loss=auto` stands for. It gives rare classes their due."""

    @abstractmethod
    def decide(self, logits: np.ndarray) -> np.ndarray:
        """The network's answers, in the form of labels."""

    @abstractmethod
    def tally(self, logits: np.ndarray, labels: np.ndarray) -> Tally: ...

    @abstractmethod
    def mistakes(
        self, logits: np.ndarray, confidences: np.ndarray, labels: np.ndarray
    ) -> list[tuple[int, int]]:
        """Each wrong answer as an image's place and a class, the most confident first."""

    @abstractmethod
    def disagreement(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """For each image, the log odds with which the network rejects its label."""

    def confusion(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
        """Images by true and predicted class, where the task has such a matrix."""
        return None

    def baselines(self, labels: np.ndarray) -> dict[str, float]:
        """What the best constant answer scores in each metric."""
        answer = self.constant_answer(labels)[None]
        given = self.counts(self.decide(answer)) * len(labels)
        labelled = self.counts(labels)
        logits = np.broadcast_to(answer, (len(labels), len(self.classes)))
        answers = Answers(logits, labels, Tally(labelled, given, labelled * (given > 0)))
        return {name: METRICS[name].measure(answers) for name in self.metrics}

    def score(
        self, logits: np.ndarray, labels: np.ndarray, leads: np.ndarray | None = None
    ) -> dict[str, float]:
        """Each metric, in percent. `leads` are the logits less any thresholds."""
        logits = finite(logits)
        answers = Answers(logits, labels, self.tally(logits if leads is None else leads, labels))
        return {name: METRICS[name].measure(answers) for name in self.metrics}


class SingleLabel(Task):
    multi_label = False
    metrics = ("accuracy", "balanced_accuracy", "f1")
    counts_accuracy = True

    def encode(self, indices: Sequence[Sequence[int]]) -> np.ndarray:
        if any(len(each) != 1 for each in indices):
            raise UserError(
                "This data has images with several labels or none, but the run gives each image "
                "one. Score it on single-label data."
            )
        return np.array([each[0] for each in indices], np.int64)

    def names(self, label: Any) -> tuple[str, ...]:
        return (self.classes[label],)

    def counts(self, labels: np.ndarray) -> np.ndarray:
        return np.bincount(labels, minlength=len(self.classes))

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def constant_answer(self, labels: np.ndarray) -> np.ndarray:
        return self.counts(labels)

    def check_loss(self, loss: AnyLoss) -> None:
        """Every loss can."""

    def choose_loss(self, given: AutoLoss) -> AnyLoss:
        changes = {"type": "sparse_softmax", "class_weights": "balanced"}
        return SoftmaxLoss.model_validate(given.model_dump() | changes)

    def decide(self, logits: np.ndarray) -> np.ndarray:
        return logits.argmax(1)  # a top-k test would count a dead network's ties as right

    def tally(self, logits: np.ndarray, labels: np.ndarray) -> Tally:
        given = self.decide(logits)
        return Tally(self.counts(labels), self.counts(given), self.counts(labels[given == labels]))

    def mistakes(
        self, logits: np.ndarray, confidences: np.ndarray, labels: np.ndarray
    ) -> list[tuple[int, int]]:
        given = self.decide(logits)
        order = np.argsort(-confidences, kind="stable")
        return [(place, given[place]) for place in order if given[place] != labels[place]]

    def disagreement(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        others, own = logits.copy(), (np.arange(len(labels)), labels)
        others[own] = -np.inf
        return others.max(1) - logits[own]

    def confusion(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        matrix = np.zeros((len(self.classes),) * 2, np.int64)
        np.add.at(matrix, (labels, self.decide(logits)), 1)
        return matrix


class MultiLabel(Task):
    multi_label = True
    metrics = ("map", "f1")
    counts_accuracy = False

    def encode(self, indices: Sequence[Sequence[int]]) -> np.ndarray:
        labels = np.zeros((len(indices), len(self.classes)), np.uint8)
        images = np.repeat(np.arange(len(indices)), [len(each) for each in indices])
        labels[images, [index for each in indices for index in each]] = 1
        return labels

    def names(self, label: Any) -> tuple[str, ...]:
        return tuple(self.classes[index] for index in np.flatnonzero(label))

    def counts(self, labels: np.ndarray) -> np.ndarray:
        return labels.sum(0, dtype=np.int64)

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """An image counts under its rarest label. Images with no label are a group of their own."""
        places = self.counts(labels).argsort(kind="stable").argsort()
        images, classes = labels.nonzero()
        strata = np.full(len(labels), len(places))
        np.minimum.at(strata, images, places[classes])
        return strata

    def constant_answer(self, labels: np.ndarray) -> np.ndarray:
        return np.ones(len(self.classes))

    def check_loss(self, loss: AnyLoss) -> None:
        if loss.picks_one_class:
            raise UserError(
                f"loss={loss.type} picks one class per image, but this data has images with "
                "several labels. Use loss=sigmoid or loss=weighted."
                + " For your own, set loss.activation=sigmoid."
                * (loss.type == "custom")
            )
        if loss.class_weights:
            raise UserError(
                "loss.class_weights needs one label per image. "
                "For multi-label data use loss=weighted loss.pos_weight=balanced."
            )

    def choose_loss(self, given: AutoLoss) -> AnyLoss:
        return WeightedLoss(label_smoothing=given.label_smoothing, pos_weight="balanced")

    def decide(self, logits: np.ndarray) -> np.ndarray:
        return logits > 0

    def tally(self, logits: np.ndarray, labels: np.ndarray) -> Tally:
        given = self.decide(logits)
        return Tally(self.counts(labels), self.counts(given), self.counts(given & (labels > 0)))

    def mistakes(
        self, logits: np.ndarray, confidences: np.ndarray, labels: np.ndarray
    ) -> list[tuple[int, int]]:
        """Only an image's worst label counts."""
        errors = np.where(labels > 0, -logits, logits)
        worst, sizes = errors.argmax(1), errors.max(1)
        order = np.argsort(-sizes, kind="stable")
        return [(place, worst[place]) for place in order if sizes[place] > 0]

    def disagreement(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.where(labels > 0, -logits, logits).max(1)


def make_task(classes: Sequence[str], multi_label: bool, metric: str | None = None) -> Task:
    kind = MultiLabel if multi_label else SingleLabel
    return kind(list(classes), metric or kind.metrics[0])
