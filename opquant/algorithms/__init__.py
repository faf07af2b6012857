"""The algorithms that keep a quantized model close to the float one. Each is a registered step."""
