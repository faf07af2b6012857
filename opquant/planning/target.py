"""The record that describes one backend."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from opquant.core.demand import OUTPUT
from opquant.core.errors import QuantizationError, suggest
from opquant.core.schemes import AUTO, Scheme
from opquant.core.traits import Trait, ops
from opquant.language import LanguageBackend
from opquant.planning.quirks import Quirks
from opquant.rewrites.engine import Rewrite
from opquant.rules import Registry
from opquant.runtimes import Tolerance
from opquant.runtimes.program import Compiler
from opquant.validators import Row, Table
from opquant.validators.consistency import contradictions

_CLAMPS = {
    *ops(Trait.CLAMP),
    torch.ops.aten.relu6.default,
    torch.ops.aten.clamp_min.default,
    torch.ops.aten.clamp_max.default,
}


@dataclass(frozen=True, kw_only=True)
class Target(Quirks):
    """A backend at one version. The fields that few backends set are those of its base class, `Quirks`.

    Attributes:
        name: the name in messages and reports, such as "htp:SM8650".
        version: the chip's version, which is compared with each row's `since`.
        schemes: the precisions that a user can ask for.
        rules: what each operator does with its tensors.
        table: the combinations of formats that the backend accepts.
        custom_rows: returns the rows of a backend op that `table` lacks, as a user's rule may name one.
        fusions: pairs of backend ops, the second a clamp, between which the chip does not round.
        rewrites: replace operators by others that the backend has, before anything is quantized.
        lowering: compiles a converted graph. It is a `Lowering`, or any object with that class's `compile`.
        tolerance: how far the backend's arithmetic may lie from a graph's. `lower` holds each program to it.
        steps: names the backend's own registered steps, which the presets try after equalization.
        language: the backend's part of `opquant.llm`.
    """

    name: str
    version: int = 0
    schemes: Sequence[Scheme]
    rules: Registry = field(repr=False)
    table: Table = field(repr=False)
    custom_rows: Callable[[str], Sequence[Row]] | None = field(default=None, repr=False)
    fusions: frozenset[tuple[str, str]] = field(default=frozenset(), repr=False)
    rewrites: Sequence[Rewrite] = field(default=(), repr=False)
    lowering: Compiler | None = field(default=None, repr=False)
    tolerance: Tolerance = field(default=Tolerance(), repr=False)
    steps: Sequence[str] = field(default=(), repr=False)
    language: type[LanguageBackend] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.rules, Registry) or not isinstance(self.table, Table):
            raise QuantizationError(f"{self.name} needs rules=Registry([...]) and table=Table([...]).")
        if self.language and not (isinstance(self.language, type) and issubclass(self.language, LanguageBackend)):
            raise QuantizationError(f"{self.name} needs a subclass of LanguageBackend as language=, or None.")
        faults = list(contradictions(self.table))
        names = [scheme.name for scheme in self.schemes]
        if len(set(names)) < len(names) or not names or any(name != name.lower() for name in names):
            faults.append("it needs at least one scheme, each with a lower-case name of its own")
        known = {rule.backend_op for rule in self.rules.values()} | {row.op for row in self.table}
        faults += [
            f"fusions names {op}, which no rule or row does" for op in sorted({*itertools.chain(*self.fusions)} - known)
        ]
        faults += self.fusion_faults(self.rules)
        if faults:
            raise QuantizationError(f"The target {self.name} contradicts itself: {'. Also, '.join(faults)}.")

    def fusion_faults(self, rules: Registry) -> list[str]:
        """Return the reasons why a graph would round inside a fusion, where the backend does not."""
        faults = []
        for first, second in sorted(self.fusions):
            others = [op for op, rule in rules.items() if rule.backend_op == second and op not in _CLAMPS]
            if self.marks_fused and others:
                faults.append(
                    f"the fusion of {first} and {second} needs a clamp as its second op, and {others[0]} is none; "
                    "write the two as a Pattern, or set marks_fused=False"
                )
            if any(OUTPUT in row.ports and row.ports[OUTPUT].fixed for row in self.rows(first)):
                faults.append(f"the fusion of {first} and {second} cannot skip the fixed encoding of {first}; drop one")
        return faults

    def scheme(self, name: str) -> Scheme:
        """Return the scheme of this name, in any case. "auto" is "8a8w", unless the target can `choose_schemes`."""
        if str(name).lower() == AUTO.name:
            return AUTO if self.choose_schemes else self.scheme("8a8w")
        known = {scheme.name: scheme for scheme in self.schemes}
        if str(name).lower() not in known:
            raise QuantizationError(f"{self.name} has no scheme {name!r}. {suggest(str(name), known)}")
        return known[name.lower()]

    @property
    def float_scheme(self) -> Scheme | None:
        """The scheme that runs ops in the backend's own floating point, if it has one."""
        return next((scheme for scheme in self.schemes if not (scheme.activation_bits or scheme.weight_bits)), None)

    def rows(self, backend_op: str) -> Sequence[Row]:
        """Return the rows of a backend op, from `table` or else from `custom_rows`."""
        return self.table.rows(backend_op) or (self.custom_rows(backend_op) if self.custom_rows else ())
