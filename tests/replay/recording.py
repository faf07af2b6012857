"""A converted graph as text that is equal only if its ops and all its constants are."""

import itertools

import torch

import opquant
from opquant.core.graph import is_constant, stored
from opquant.core.inputs import digest


def recording(case):
    torch.manual_seed(0)
    outcome = case()
    is_result = isinstance(outcome, opquant.Result)
    steps = [step.name for step in outcome.report.steps if step.kept] if is_result else []
    return {"steps": steps, "nodes": lines(outcome.module if is_result else outcome)}


def lines(module):
    """One line for each op, in which a constant is known by its values and any other operand by its op's name."""

    def operand(node):
        return f"constant {digest([stored(node)], '')}" if is_constant(node) else node.name

    calls = (node for node in module.graph.nodes if node.op in ("call_function", "output"))
    return [f"{node.name} = {node.target}{torch.fx.map_arg((node.args, dict(node.kwargs)), operand)}" for node in calls]


def difference(recorded, now):
    for before, after in itertools.zip_longest(recorded["nodes"], now["nodes"]):
        if before != after:
            return (
                f"CHANGED\n  was {before}\n  now {after}\n  the steps were {recorded['steps']}, and are {now['steps']}"
            )
    return ""
