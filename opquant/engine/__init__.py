"""What the algorithms run on: the executor, the objective, sensitivities, and the protocol of a step."""
