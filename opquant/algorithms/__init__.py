"""The algorithms that keep a quantized model close to the float one: one to a file, each a registered step."""
