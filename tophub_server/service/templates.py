"""The registry, with the templates that a user declares."""

from pathlib import Path

from tophub_server.core.errors import BadInput
from tophub_server.core.registry import BUILTIN, Registry
from tophub_server.formats.text import read_text


def load_registry(templates: Path | None) -> Registry:
    if templates is None:
        return BUILTIN
    try:
        return BUILTIN.extended(read_text(templates))
    except BadInput as error:
        raise BadInput(f"{templates}: {error}") from None
