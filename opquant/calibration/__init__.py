"""From the values that a graph computes to its encodings. All is keyed by names, and nothing holds a node."""
