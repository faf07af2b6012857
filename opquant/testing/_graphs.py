"""A small model kept as Python source, so that what is printed is what ran."""

import re
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

BATCHES = 6  # to calibrate on; few, as their tensors are tiny and a run has a thousand models

_SOURCE = """\
import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
{members}
    def forward(self, {inputs}):
{body}        return [{outputs}]


def batch(index):
{draws}    return ({inputs},)
"""


@dataclass(frozen=True)
class Step:
    """One tensor, named `t<number>`. `code` computes it from earlier ones or, if it reads none, draws an input.

    `member` builds the layer or constant `self.m<number>`. `write` is a statement that follows `code`.
    """

    number: int
    code: str
    member: str = ""
    write: str = ""

    @property
    def name(self) -> str:
        return f"t{self.number}"

    @property
    def reads(self) -> list[str]:
        names = re.findall(r"\bt\d+\b", f"{self.code} {self.write}")
        return [name for name in dict.fromkeys(names) if name != self.name]


@dataclass(frozen=True)
class Graph:
    """A generated model. Each step has its own random seed, so removing one step leaves the others unchanged."""

    seed: int
    scheme: str
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]

    @property
    def ops(self) -> list[Step]:
        return [step for step in self.steps if step.reads]

    def pruned(self) -> Self:
        """Return the graph without the steps that no output needs."""
        needed = set(self.outputs)
        for step in reversed(self.steps):
            if step.name in needed:
                needed.update(step.reads)
        return replace(self, steps=tuple(step for step in self.steps if step.name in needed))

    def source(self) -> str:
        """Return Python source that defines `Model` and `batch(index)`."""

        def seeding(step: Step) -> int:
            return (self.seed * 100 + step.number) * 10

        inputs = [step for step in self.steps if not step.reads]
        members = (
            f"torch.manual_seed({seeding(step)})\n        self.m{step.number} = {step.member}"
            for step in self.ops
            if step.member
        )
        body = (line for step in self.ops for line in (f"{step.name} = {step.code}", step.write) if line)
        draws = (f"torch.manual_seed({seeding(step)} + index)\n    {step.name} = {step.code}" for step in inputs)
        return _SOURCE.format(
            members="".join(f"        {line}\n" for line in members),
            inputs=", ".join(step.name for step in inputs),
            body="".join(f"        {line}\n" for line in body),
            outputs=", ".join(self.outputs),
            draws="".join(f"    {line}\n" for line in draws),
        )

    def build(self) -> tuple[nn.Module, list[tuple[Tensor, ...]]]:
        """Return the model and its batches."""
        names: dict[str, Any] = {"__name__": __name__}
        exec(self.source(), names)
        with torch.random.fork_rng(devices=[]):
            return names["Model"]().eval(), [names["batch"](index) for index in range(BATCHES)]

    @torch.no_grad()
    def values(self) -> dict[str, Tensor]:
        """Return each step's float results by name, stacked over the batches."""
        names = tuple(step.name for step in self.steps)
        model, batches = replace(self, outputs=names).build()
        calls = [[tensor.clone() for tensor in model(*batch)] for batch in batches]
        return dict(zip(names, map(torch.stack, zip(*calls, strict=True)), strict=True))
