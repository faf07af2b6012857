"""Turning audio clips into features of one shape."""

import bisect
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy

from opquant.core.errors import QuantizationError, require_number

_USUAL_SECONDS = 10  # an utterance or a sound event is seldom longer, and attention's cost grows with the square
_SHORTEST_SECONDS = 0.1  # the first conv or Fourier transform needs some dozen milliseconds
_LONGEST_SECONDS = 600


class Extracting:
    """The feature `extractor` of the model called `name`. It takes one channel of `rate` samples per second."""

    def __init__(self, name: str, extractor: Any) -> None:
        self._name, self.extractor, self.rate = name, extractor, int(extractor.sampling_rate)

    @functools.cached_property
    def is_fixed(self) -> bool:
        """Whether the extractor gives every clip one shape by itself, as Whisper's does."""
        return self._shape(self.rate) == self._shape(2 * self.rate)

    @functools.cached_property
    def is_raw(self) -> bool:
        """Whether the model takes the samples themselves, as wav2vec 2.0 does."""
        return self._shape(self.rate)[-1] == self.rate

    def window(self, seconds: float | None, shape: Sequence[int] | None, longest: int | None) -> int:
        """Return the number of a clip's samples that the program takes.

        That follows from the user's `seconds`, or else the `shape` of an existing program's first input, or else the
        `longest` of the clips.
        """
        if self.is_fixed:
            own = getattr(self.extractor, "n_samples", _USUAL_SECONDS * self.rate)
            if seconds is not None and round(seconds * self.rate) != own:
                raise QuantizationError(f"{self._name} pads every clip to a length of its own. Leave --seconds out.")
            return own
        if seconds is not None:
            return round(require_number("--seconds", seconds, _SHORTEST_SECONDS, _LONGEST_SECONDS) * self.rate)
        if shape is not None:
            return shape[-1] if self.is_raw else self._longest_within(math.prod(shape[1:]))
        return self.rate * min(math.ceil(longest / self.rate) if longest else _USUAL_SECONDS, _USUAL_SECONDS)

    def __call__(self, waveform: Any, samples: int) -> Mapping[str, Any]:
        """Return the tensors of a waveform that has at most so many `samples`, in the shape that those give."""
        if self.is_fixed:
            return self._features(waveform)
        if self.is_raw:  # the extractor then masks its padding, if the model was trained so
            return self._features(waveform, padding="max_length", max_length=samples)
        return self._features(numpy.pad(waveform, (0, samples - len(waveform))))

    def _features(self, waveform: Any, **options: Any) -> Mapping[str, Any]:
        return self.extractor(waveform, sampling_rate=self.rate, return_tensors="pt", **options)

    def _shape(self, samples: int) -> tuple[int, ...]:
        noise = numpy.random.default_rng(0).uniform(-1, 1, samples).astype(numpy.float32)  # silence has no variance
        return tuple(self._features(noise)[self.extractor.model_input_names[0]].shape)

    def _longest_within(self, values: int) -> int:
        """Return the most samples whose features are no more than so many `values`."""
        least, beyond = round(_SHORTEST_SECONDS * self.rate), self.rate
        while math.prod(self._shape(beyond)) <= values and beyond < _LONGEST_SECONDS * self.rate:
            beyond *= 2
        return bisect.bisect_right(range(beyond), values, least, key=lambda count: math.prod(self._shape(count))) - 1
