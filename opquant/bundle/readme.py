"""The short page in a bundle that says whether to ship the program, and how to call and check it."""

import re
from collections.abc import Iterator

from opquant.bundle.manifest import NAME, Manifest, Method, Port

_MOST_PORTS = 12  # of one side of a method; a cache has hundreds, which the manifest lists


def text_of(manifest: Manifest) -> str:
    """Return the page as Markdown."""
    sections = _verdict(manifest), _calling(manifest), _linking(manifest), _checking(manifest)
    return "\n\n".join(paragraph for section in sections for paragraph in section) + "\n"


def _verdict(manifest: Manifest) -> Iterator[str]:
    verdict = manifest.verdict
    yield f"# {_plain(manifest.model)} for {_plain(manifest.target)}"
    yield f"**Verdict: {verdict.standing}.** {_plain(verdict.headline)} {_plain(verdict.evidence or '')}".rstrip()
    outputs = [f"{_code(name)}: {_plain(level)}" for name, level in verdict.outputs.items()][:_MOST_PORTS]
    if items := [*outputs, *map(_plain, verdict.next_steps)]:
        yield "\n".join(f"- {item}" for item in items)
    yield (
        f"opquant {manifest.opquant} made {_code(manifest.program.file)} with the scheme {_code(manifest.scheme)}. "
        f"It has run on no device. `{NAME}` has the details of all that follows."
    )


def _calling(manifest: Manifest) -> Iterator[str]:
    yield "## Calling it"
    for method in manifest.methods:
        state = " It keeps state between calls." if method.keeps_state else ""
        yield f"{_code(method.name)} takes and returns these, in this order.{state}"
        yield "\n".join(["| | Name | Type | Shape | Notes |", "|---|---|---|---|---|", *_rows(method)])
    if (own := manifest.preprocessing) is not None:
        how = (
            "the steps under `preprocessing`"
            if own.steps
            else f"the processor that {_code(own.config or '')} describes"
        )
        sample = f" They turn {_code(own.sample)} into the reference input." if own.sample and own.steps else ""
        yield f"Prepare each {'clip' if own.kind == 'audio' else own.kind} by {how}.{sample}"
    elif manifest.language is None:
        yield "The bundle knows no preprocessing. Prepare the inputs as the calibration data was prepared."
    if manifest.tokenizer:
        yield f"The tokenizer is in {_code(manifest.tokenizer.folder)}."
    if manifest.labels:
        yield f"`labels` names the {len(manifest.labels):,} classes in their order."
    if (language := manifest.language) is not None:
        if language.runner:
            yield f"A stock runner drives it with:\n\n{_block([language.runner])}"
        yield from map(_plain, language.notes)


def _rows(method: Method) -> Iterator[str]:
    for word, ports in (("Input", method.inputs), ("Output", method.outputs)):
        for place, port in enumerate(ports[:_MOST_PORTS]):
            shape = "" if port.shape is None else f"({', '.join(str(size or 'any') for size in port.shape)})"
            name = _code(port.name).replace("|", "\\|")
            yield f"| {word} {place} | {name} | {port.dtype} | {shape} | {'; '.join(_remarks(port))} |"
        if len(ports) > _MOST_PORTS:
            yield f"| | {len(ports) - _MOST_PORTS} more | | | |"


def _remarks(port: Port) -> Iterator[str]:
    if port.shape is None:
        yield f"always {_plain(repr(port.value))}"
    if port.axes:
        yield ", ".join(port.axes)
    if port.layout not in (None, "row-major"):
        yield f"{port.layout} in memory"
    if port.largest:
        yield f"at most {tuple(port.largest)}"
    if port.encoding:
        yield f"codes with the scale {port.encoding.scale:.9g} and the zero point {port.encoding.zero_point}"
    if port.updates:
        yield "the input's new contents"


def _linking(manifest: Manifest) -> Iterator[str]:
    if manifest.libraries:
        yield "## What to link"
        rows = (f"| {_plain(own.name)} | {_plain(own.release)} | {_plain(own.build)} |" for own in manifest.libraries)
        yield "\n".join(["| Library | Release | Build |", "|---|---|---|", *rows])
    if settings := manifest.program.settings:
        yield f"The app must match {', '.join(_code(f'{name}={own}') for name, own in settings.items())}."


def _checking(manifest: Manifest) -> Iterator[str]:
    yield "## Checking it on a device"
    if manifest.methods:
        yield (
            "`reference` holds a made-up input and its expected outputs, as raw tensors. Give that input to a freshly "
            "loaded program, and its outputs to `python check.py METHOD FILE...`, which knows their tolerances."
        )
    if (text := manifest.language and manifest.language.reference) and text.prompt and text.answer:
        which = f"those after the first {text.sure}" if text.sure else "any of them"
        sure = f"Another runtime's rounding may change {which}." if text.sure < len(text.ids) else ""
        yield f"The likeliest tokens after {_code(repr(text.prompt))} are {_code(repr(text.answer))}. {sure}".rstrip()
    if manifest.check.commands:
        yield f"Run these commands in this folder:\n\n{_block(manifest.check.commands)}"
    yield from map(_plain, manifest.check.notes)


def _plain(text: str) -> str:
    """Return `text` on one line, and so that Markdown shows it as it is."""
    return re.sub(r"[\\`*\[\]<>|&~]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))


def _code(text: str) -> str:
    fence, text = "`" * (_most_backticks(text) + 1), " ".join(text.splitlines())
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _block(lines: list[str]) -> str:
    fence = "`" * max(_most_backticks("".join(lines)) + 1, 3)
    return "\n".join([f"{fence}sh", *lines, fence])


def _most_backticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
