"""The outputs of a plan and its encodings: the converted graph, and the files of a saved result."""
