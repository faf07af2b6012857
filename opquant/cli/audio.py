"""Reading audio files as one channel at a model's sampling rate."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

import numpy
from numpy.typing import NDArray

from opquant.cli.folders import files_below
from opquant.cli.notes import Notes
from opquant.core.errors import QuantizationError
from opquant.core.extras import imported

Waveform = NDArray[numpy.float32]

MOST_SECONDS = 3600  # of one file, which is held in memory


def waveform(path: Path, rate: int) -> Waveform:
    """Return a file's samples at `rate`, with its channels mixed. Its contents decide the format, not its suffix."""
    soundfile = _library("soundfile")
    try:
        with path.open("rb") as opened, soundfile.SoundFile(opened) as file:
            if file.frames > MOST_SECONDS * file.samplerate:
                raise QuantizationError(f"{path} lasts more than {MOST_SECONDS // 60} minutes. Split it.")
            samples, own_rate = file.read(dtype="float32", always_2d=True).mean(1), file.samplerate
    except soundfile.SoundFileError as error:
        raise QuantizationError(f"{path} is no audio that can be read. Save it as WAV, FLAC, Ogg or MP3.") from error
    except OSError as error:
        raise QuantizationError(f"{path} cannot be read: {error.strerror}. Name an audio file.") from error
    if not len(samples) or not numpy.isfinite(samples).all():
        raise QuantizationError(f"{path} holds no sound, or samples that are not finite. Record it again.")
    return samples if own_rate == rate else _library("soxr").resample(samples, own_rate, rate)


def clips(
    source: Path, rate: int, most: int, ordered: Callable[[list[Path]], list[Path]] | None = None
) -> list[Waveform]:
    """Return the waveform of a file, or of up to `most` files of a folder. What is no audio there is noted.

    The files are the first that `ordered` returns, or else lie evenly over the folder.
    """
    if not source.is_dir():
        return [waveform(source, rate)]
    _library("soundfile")
    with Notes(source, "file") as notes:
        paths = files_below(source, notes)
        paths = ordered(paths) if ordered else spread(paths, most)
        found = list(itertools.islice(_readable(paths, rate, notes), most))
    if not found:
        raise QuantizationError(f"{source} holds no audio that can be read. Put WAV, FLAC, Ogg or MP3 files there.")
    return found


def spread(paths: list[Path], count: int) -> list[Path]:
    """Return the paths in an order whose first `count` lie evenly among all."""
    step = max(len(paths) // count, 1)
    return [path for start in range(step) for path in paths[start::step]]


def _readable(paths: list[Path], rate: int, notes: Notes) -> Iterator[Waveform]:
    for path in paths:
        try:
            yield waveform(path, rate)
        except QuantizationError as error:
            notes.add("left out", path, str(error).removeprefix(f"{path} ").partition(". ")[0])


def _library(name: str) -> ModuleType:
    return imported(name, "llm", "Audio files need")
