"""From a graph, the rules and a table to a plan: the format of each tensor, and which tensors are tied."""
