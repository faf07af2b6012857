"""Running a `.tflite` file on LiteRT's interpreter."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from opquant.backend import QuantizationError, captured_output

_RESOLVERS = {
    "xnnpack": OpResolverType.BUILTIN,
    "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "reference": OpResolverType.BUILTIN_REF,
}


class Session:
    """A loaded file, whose variables carry over from call to call. `kernels` is one of the lowering's `KERNELS`."""

    def __init__(self, content: bytes, kernels: str, threads: int) -> None:
        with captured_output(), _explaining("load the file"):  # the delegate announces itself on standard error
            self._interpreter = interpreter = Interpreter(
                model_content=content, num_threads=threads, experimental_op_resolver_type=_RESOLVERS[kernels]
            )
            interpreter.allocate_tensors()
        keys = interpreter.get_signature_list()
        self._inputs = {key: interpreter.get_signature_runner(key).get_input_details() for key in keys}

    def run(self, signature: str, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Return a signature's outputs by name, for its inputs by name. All are NumPy arrays."""
        for name, wanted in self._inputs[signature].items():
            given, shape = feed[name], wanted["shape"].tolist()
            if (given.dtype, list(given.shape)) != (wanted["dtype"], shape):  # the runner would resize the tensor
                raise QuantizationError(
                    f"The file takes '{name}' as {wanted['dtype'].__name__} of the shape {shape}, and got "
                    f"{given.dtype} of {list(given.shape)}. Pass inputs like the example, or lower again with these."
                )
        with _explaining("run the file on these inputs"):
            outputs = self._interpreter.get_signature_runner(signature)(**feed)
        return {name: np.asarray(values) for name, values in outputs.items()}  # a tensor of rank 0 comes as a number

    def repeat(self) -> None:
        """Run the first signature again on what its inputs hold, without copying any tensor in or out."""
        self._interpreter.invoke()


@contextlib.contextmanager
def _explaining(action: str) -> Iterator[None]:
    """Turn an error of the interpreter into one of opquant's."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise QuantizationError(f"LiteRT cannot {action}: {' '.join(str(error).split()).rstrip('.')}.") from error
