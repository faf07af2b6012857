"""Names on Hugging Face: the revision that a name may carry, single files, and the hub's own errors."""

import re
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from opquant.core.errors import QuantizationError, first_line
from opquant.core.extras import imported
from opquant.core.files import expanded

_NAME = r"(?P<repository>\w[\w.-]*(?:/[\w.-]+)??)(?:@(?P<revision>[^@/]+))?(?P<file>/[^/]+\.gguf)?"


class Place(NamedTuple):
    """A local path or a name on the hub, and the branch, tag or commit if one was asked for."""

    name: str
    revision: str | None = None


def pinned(name: Any, revision: str | None) -> Any:
    """Return `name` with its `revision`, as "owner/model@revision". Every loader takes that spelling."""
    if revision is None:
        return name
    parts = re.fullmatch(_NAME, name) if isinstance(name, str) and not expanded(name).exists() else None
    if parts is None:
        given = repr(name) if isinstance(name, str) else f"this {type(name).__name__}"
        raise QuantizationError(f"A revision is for a name on Hugging Face, and {given} is none. Leave it out.")
    if parts["revision"] or not isinstance(revision, str) or not revision.strip():
        raise QuantizationError(f"Give {name!r} one revision: the name of a branch or a tag, or a commit's hash.")
    return f"{parts['repository']}@{quote(revision, safe='')}{parts['file'] or ''}"


def place_of(source: Any) -> Place:
    """Split a path, or a name that `pinned` may have returned, into what the hub's libraries take."""
    path = expanded(source)
    parts = None if path.exists() else re.fullmatch(_NAME, path.as_posix())
    if parts is None:
        return Place(str(path))
    return Place(parts["repository"] + (parts["file"] or ""), parts["revision"] and unquote(parts["revision"]))


def errors() -> Any:
    """Return the module of the hub's exceptions."""
    return imported("huggingface_hub.errors", "models", "A model by name needs")


def own_file(source: str, name: str) -> Path | None:
    """Return the local path of a model's file, or `None` if the model has no such file.

    Raises the hub's `LocalEntryNotFoundError` if the hub is out of reach and the cache does not tell.
    """
    place = place_of(source)
    if Path(place.name).is_dir():
        return path if (path := Path(place.name, name)).is_file() else None
    hub = imported("huggingface_hub", "models", "A model by name needs")
    try:
        return Path(hub.hf_hub_download(place.name, name, revision=place.revision))
    except errors().LocalEntryNotFoundError as error:
        # A mirror answers with a bare 404, and the cache notes the files that the hub itself did not have.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if status != HTTPStatus.NOT_FOUND and not hub.try_to_load_from_cache(place.name, name, revision=place.revision):
            raise
        return None
    except errors().EntryNotFoundError:
        return None


def explained(error: BaseException, remedy: str) -> str:
    """Return why a model did not load, and what to do. If the hub has refused it, all of its own hint is kept."""
    refusals = errors().GatedRepoError, errors().RepositoryNotFoundError, errors().RevisionNotFoundError
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, refusals):
        cause = cause.__cause__ or cause.__context__
    if cause is None:
        return f"{first_line(error)}. {remedy}"  # type: ignore[arg-type]
    lines = (line.strip() for line in str(error).splitlines())
    hint = " ".join(line if line.endswith((".", ":", "?")) else f"{line}." for line in lines if line)
    if isinstance(cause, errors().GatedRepoError):
        return f"{hint} Once you have access, log in with `hf auth login`, or set HF_TOKEN."
    return f"{hint} {'Name another revision.' if isinstance(cause, errors().RevisionNotFoundError) else remedy}"
