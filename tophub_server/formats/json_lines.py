"""One line as JSON, with a plain cause when it is not."""

import json
from typing import Any

from tophub_server.core.errors import BadInput


class NotJson(BadInput):
    pass


def load(text: bytes) -> Any:
    """Reads JSON. Like Python's reader, which TVM uses, it accepts NaN; callers refuse that."""
    try:
        return json.loads(text.decode())
    except UnicodeDecodeError as error:
        raise NotJson(
            f"byte {error.start + 1} is not UTF-8; a log is text, plain or gzipped"
        ) from None
    except RecursionError:
        raise BadInput("lists or objects are nested too deep") from None
    except json.JSONDecodeError as error:
        if text.count(b"\t") in (4, 5) and not text.startswith((b"{", b"[")):
            raise BadInput(
                "a pickled record, which is never loaded since a pickle can run code; "
                'write the log with protocol="json"'
            ) from None
        cause = error.msg.removesuffix(" at")
        raise NotJson(f"not valid JSON: {cause} at column {error.colno}") from None
    except ValueError:
        raise BadInput("a number has too many digits") from None
