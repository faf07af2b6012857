"""The format of a bundle's manifest. docs/bundle.md describes each key."""

from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from opquant.core.documents import validated
from opquant.core.files import read_bytes
from opquant.runtimes import Library

FORMAT_VERSION = 1
NAME = "manifest.json"

_MOST_BYTES = 2**26
_PART = r"[^/\\:.][^/\\:]*"  # so that no path in a manifest leads out of its folder
RelativePath = Annotated[str, pydantic.Field(pattern=rf"^{_PART}(/{_PART})*$")]


class _Record(pydantic.BaseModel, extra="forbid", ser_json_inf_nan="strings"):
    pass


class Encoding(_Record):
    """A code from `least` to `most` stands for `(code - zero_point) * scale`."""

    scale: float
    zero_point: int
    least: int
    most: int


class Values(_Record):
    """A raw tensor of the reference call. In an output, all but `outliers` values must lie within `atol` of it."""

    file: RelativePath
    shape: list[int]
    atol: float | None = None
    outliers: int | None = None


class Port(_Record):
    """An input or an output. One that is no tensor has a fixed `value`, and the name of its type as `dtype`."""

    name: str
    dtype: str
    shape: list[int | None] | None = None
    smallest: list[int] | None = None
    largest: list[int] | None = None
    axes: list[str] | None = None
    layout: Literal["row-major", "channels-last", "permuted"] | None = None
    dim_order: list[int] | None = None
    encoding: Encoding | None = None
    updates: str | None = None
    value: Any = None
    reference: Values | None = None


class Method(_Record):
    """A method, with its ports in the order in which the file has them."""

    name: str
    inputs: list[Port]
    outputs: list[Port]
    keeps_state: bool
    expected_from: Literal["program", "graph"]


class Program(_Record):
    file: RelativePath
    format: str
    settings: dict[str, Any]
    constants: dict[str, Any]


class Verdict(_Record):
    standing: str
    headline: str
    next_steps: list[str]
    outputs: dict[str, str]
    evidence: str | None = None


class Preprocessing(_Record):
    """How an image, a text or a clip becomes the inputs. `sample` gives the reference inputs."""

    kind: Literal["image", "text", "audio"]
    steps: list[dict[str, Any]] | None = None
    processor: str | None = None
    config: RelativePath | None = None
    sample: RelativePath | None = None


class Tokenizer(_Record):
    folder: RelativePath
    file: RelativePath | None = None
    special_ids: dict[str, int]
    prompts: dict[str, str] | None = None


class Generation(_Record):
    """The likeliest tokens after a prompt. A correct runtime gives at least the first `sure` of them."""

    prompt: str | None = None
    prompt_ids: list[int]
    answer: str | None = None
    ids: list[int]
    sure: int


class Language(_Record):
    interface: dict[str, Any]
    runner: str | None = None
    notes: list[str]
    reference: Generation | None = None


class Check(_Record):
    commands: list[str]
    notes: list[str]


class Manifest(_Record):
    """`files` has the SHA-256 of each other file of the bundle."""

    format_version: Literal[1]
    opquant: str
    model: str
    target: str
    scheme: str
    verdict: Verdict
    program: Program
    libraries: list[Library]
    methods: list[Method]
    preprocessing: Preprocessing | None = None
    tokenizer: Tokenizer | None = None
    labels: list[str] | None = None
    similarity: dict[str, float] | None = None
    language: Language | None = None
    check: Check
    files: dict[RelativePath, str]

    def to_json(self) -> str:
        return self.model_dump_json(indent=1, exclude_none=True) + "\n"


def read(path: Path) -> Manifest:
    """Return the manifest at `path`, or raise if it is none that this release can read."""
    return validated(pydantic.TypeAdapter(Manifest), read_bytes(path, _MOST_BYTES), "json", FORMAT_VERSION, str(path))
