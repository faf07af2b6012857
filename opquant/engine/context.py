"""The context of a run: its settings and samples, and the shortcuts that it takes on a large model."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from opquant.analysis.outline import Outline
from opquant.core.inputs import digest
from opquant.core.process_group import ProcessGroup
from opquant.core.progress import Progress
from opquant.engine import samples
from opquant.engine.budget import Budget
from opquant.engine.journal import Journal
from opquant.engine.objective import Term
from opquant.engine.outputs import ObjectiveSpec
from opquant.engine.reserving import Reserve
from opquant.engine.samples import Sample
from opquant.engine.thresholds import MEDIUM_SHARE

_FEWEST_QUICK = 4  # batches; with two sequences of text, noise in the loss hides gains of tenths of a decibel


@dataclass(frozen=True)
class Setup:
    """The settings that a run starts from.

    Attributes:
        fast: whether a large model may take the shortcuts of `Policy`. Without them, the statistics are to the last bit
            those that calibrating through torchao gives.
        reserves: whether some samples are set aside for a verdict.
        spent: the hashes of the examples that an earlier run has used, which cannot serve for the verdict.
    """

    seed: int = 0
    device: torch.device | None = None
    fast: bool = True
    budget: Budget = field(default_factory=Budget)
    progress: Progress = field(default_factory=lambda: Progress(False))
    journal: Journal = field(default_factory=Journal)
    objective: ObjectiveSpec = None
    max_bytes: float = math.inf
    reserves: bool = False
    spent: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Policy:
    """The shortcuts of a run. The defaults take none, as suits a model whose pass over all samples costs little.

    Attributes:
        is_large: a pass over all samples takes more than `Budget.free_work`. Steps may then decline on an estimate of
            their gain, and a CPU uses faster kernels, whose float results differ slightly.
        is_quick: ranges and losses come from a few samples. This ends at the first step that needs the exact ranges.
        pack_size: the number of samples that run as one batch.
        skips_wide: 16-bit activations are not rounded, since the error of 4-bit weights hides theirs.
    """

    is_large: bool = False
    is_quick: bool = False
    pack_size: int = 1
    skips_wide: bool = False


@dataclass(frozen=True)
class Criterion:
    """What the steps are judged by: one term of the loss for each output, and a `description` for the report.

    With very few output values, as of two classes, the loss is noisy. Then `head` names the last layers, whose inputs
    are compared too.
    """

    spec: ObjectiveSpec = None
    terms: Sequence[Term] = ()
    description: str = ""
    head: Sequence[str] = ()

    @property
    def name(self) -> str | None:
        """The user's `objective=`, if that is a name and no function."""
        return None if callable(self.spec) else self.spec


@dataclass(frozen=True, eq=False)
class Context:
    """Everything that a run needs besides its state. No edit of the graph changes it.

    `all_samples` holds the user's batches, one `Sample` for each. `reserve` splits them into the verdict's test set
    and the batches that are `left` to set the ranges. Those are split again: steps learn from `fit`, and are judged
    on `validation`.
    """

    seed: int
    device: torch.device
    budget: Budget
    progress: Progress
    journal: Journal
    processes: ProcessGroup
    max_bytes: float
    batch_sizes: Sequence[int]
    outline: Outline
    all_samples: Sequence[Sample]
    reserve: Reserve
    work_per_input: float  # the activation elements that the graph computes for each element of its inputs
    fit: Sequence[Sample]
    all_validation: Sequence[Sample] = ()  # empty if there is only one sample
    policy: Policy = Policy()
    criterion: Criterion = Criterion()
    has_reference: bool = False  # the verdict compares with another float model than the one that is quantized

    @property
    def validation(self) -> Sequence[Sample]:
        """The samples on which steps are judged now. If there is only one sample, it serves for that too."""
        candidates = self.all_validation or self.fit
        if not self.policy.is_quick:
            return candidates
        fewest = math.ceil(_FEWEST_QUICK / self.policy.pack_size)
        return candidates[: max(len(self.fit_subset(MEDIUM_SHARE, candidates)), fewest)]

    @property
    def calibration_samples(self) -> Sequence[Sample]:
        """The samples from which the ranges come now."""
        return self.validation if self.policy.is_quick else samples.packed(self.reserve.left, self.policy.pack_size)

    def fit_subset(self, share: float, among: Sequence[Sample] = ()) -> list[Sample]:
        """Return the first samples of `fit`, or of `among`, that make up `share` of a pass over the data.

        There is always at least one, and a small model gets all.
        """
        among = among or self.fit
        allowed = max(share * min(self.work(self.fit), self.budget.longest_pass), self.budget.free_work)
        sums = itertools.accumulate(self.work([sample]) for sample in among)
        return list(among[: max(sum(total <= allowed * 1.001 for total in sums), 1)])

    def work(self, chosen: Sequence[Sample]) -> float:
        """Estimate how many activation elements the graph computes for the `chosen` samples."""
        return self.work_per_input * max(sum(sample.elements for sample in chosen), 1)

    def relative_size(self, chosen: Sequence[Sample]) -> float:
        """Return the factor that scales `Simulation.sizes`, which are those of the first sample, to the `chosen`."""
        return sum(sample.elements for sample in chosen) / max(self.reserve.left[0].elements, 1)

    def generator(self, purpose: str) -> torch.Generator:
        """Return a generator that depends only on the seed and `purpose`, so a resumed run draws the same."""
        return torch.Generator().manual_seed(digest([], f"{self.seed} {purpose}"))
