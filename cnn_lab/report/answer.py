"""The top of a run's page: the one score to quote, and what to do about each finding."""

from dataclasses import dataclass, field

from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.result import Finding, Result, Scores
from cnn_lab.runs.split import SplitName
from cnn_lab.settings import Settings

CAUSES = {
    "dead_units": "Part of the network has gone silent",
    "vanishing_weights": "The weights have shrunk to almost nothing",
    "vanishing_gradients": "The first blocks get no signal to learn from",
    "diverged": "The numbers grew without limit",
    "not_learning": "The network has not learnt",
    "overfitting": "The network is memorising its training images",
    "weak_features": "The backbone does not suit these images",
    "class_ignored": "Some classes are never found",
    "leak": "Scored images have copies in training",
    "flat_input": "The images look blank to the network",
    "harmful_augmentation": "Mirroring or shifting the images misleads",
    "rate_too_high": "The learning rate is too high",
}


@dataclass
class Headline:
    split: SplitName
    scores: Scores
    images: int
    leaked: int
    """How many images were left out of it, because they leak from training."""


@dataclass
class Advice:
    command: str
    findings: list[Finding] = field(default_factory=list)

    @property
    def causes(self) -> list[str]:
        return list(dict.fromkeys(CAUSES[finding.kind] for finding in self.findings))


def headlines(result: Result) -> list[Headline]:
    """The likeliest to hold on new pictures first: test images chose nothing, and leaks flatter."""
    found = []
    splits: dict[SplitName, Scores | None] = {"test": result.test, "val": result.val}
    for split, scores in splits.items():
        if scores:
            count, clean = result.counts[split], scores.get("without_leaks", {})
            kept = clean.get("images", count)
            found.append(Headline(split, scores | clean, kept, count - kept))
    return sorted(found, key=lambda headline: not headline.images)


def advice(run: RunFolder, settings: Settings, findings: list[Finding]) -> list[Advice]:
    """Findings that have one remedy share an entry."""
    entries: dict[str, Advice] = {}
    for finding in findings:
        command = finding.command
        if not command or command.startswith(("cnn-lab repeat", "cnn_lab.repeat")):
            # The folder may have moved since.
            command = run.command("repeat", settings, *finding.fix.split(), anywhere=True)
        entries.setdefault(command, Advice(command)).findings.append(finding)
    return list(entries.values())
