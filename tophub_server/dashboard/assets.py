"""The style sheet and the icon, at addresses that change with their content."""

import hashlib
from pathlib import Path

from fastapi import APIRouter, Response

from tophub_server.service.errors import NotFound

router = APIRouter()

_MEDIA_TYPES = {".css": "text/css", ".svg": "image/svg+xml"}
_FILES = {
    path.name: path.read_bytes()
    for path in (Path(__file__).parent / "static").iterdir()
    if path.suffix in _MEDIA_TYPES
}
_HASHES = {name: hashlib.sha256(content).hexdigest()[:12] for name, content in _FILES.items()}


def asset_url(name: str) -> str:
    return f"/static/{name}?v={_HASHES[name]}"


@router.get("/static/{name}")
async def asset(name: str, v: str = "") -> Response:
    if name not in _FILES:
        raise NotFound("there is no such file")
    caching = "max-age=31536000, immutable" if v == _HASHES[name] else "no-cache"
    headers = {"cache-control": caching, "x-content-type-options": "nosniff"}
    return Response(_FILES[name], 200, headers, _MEDIA_TYPES[Path(name).suffix])
