"""The observers that torchao puts into a prepared graph. They collect statistics, and convert to encodings."""
