"""Making a plan from a graph, the rules and a table: the format of each tensor, and which tensors are tied."""
