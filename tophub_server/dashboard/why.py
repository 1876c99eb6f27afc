"""The page that explains misses. What was pasted travels in the address, so an audit is a link."""

import base64
import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, TypeVar

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import RedirectResponse

from tophub_server.core.errors import BadInput, TooLarge
from tophub_server.dashboard.documents.audits import Paste, audit_paste, condensed
from tophub_server.dashboard.links import Links
from tophub_server.dashboard.rendering import render, respond, wants_json
from tophub_server.dashboard.site import Form, PageNumber, Served, Site
from tophub_server.service import long_reads
from tophub_server.service.errors import NotFound

MAX_LINK_CHARS = 6000
"""Common proxies refuse a request line of more than 8 KiB."""
MAX_LINKED_BYTES = 1 << 20
SHORT_PASTE_CHARS = 1 << 14
"""A paste up to this long names some dozens of misses, and is no long read."""

Value = TypeVar("Value")

router = APIRouter()


@router.get("/why")
def linked_audit(
    request: Request,
    site: Served,
    paste: Annotated[Paste, Depends()],
    packed: str = "",
    page: PageNumber = 1,
) -> Response:
    return _audit(request, site, replace(paste, text=_unpack(packed)) if packed else paste, page)


@router.post("/why")
def posted_audit(request: Request, site: Served, form: Form) -> Response:
    """Redirects to the audit's link. One too long for a link is shown whole, without pages."""
    paste = Paste(form.get("text", ""), form.get("target", ""), form.get("package", ""))
    if not wants_json(request):
        try:
            link = _link(request, paste) or _link(request, _read(site, condensed, paste))
        except BadInput:
            link = None  # The audit shows the error beside the form.
        if link:
            return RedirectResponse(link, 303)
    return _audit(request, site, paste, None)


def _audit(request: Request, site: Site, paste: Paste, page: int | None) -> Response:
    form = {"paste": paste, "packages": site.service.catalog.refresh().packages(), "error": None}
    try:
        document = _read(site, audit_paste, paste, page)
    except (BadInput, NotFound) as error:
        if wants_json(request):
            raise
        status = 413 if isinstance(error, TooLarge) else 422
        return render(request, "why.html", form | {"error": str(error)}, status)
    return respond(request, "why.html", document, has_twin=page is not None, **form)


def _read(site: Site, work: Callable[..., Value], paste: Paste, *more: object) -> Value:
    is_long = len(paste.text) > SHORT_PASTE_CHARS
    return long_reads.read(site.service, work, paste, *more, is_long=is_long)


def _link(request: Request, paste: Paste) -> str | None:
    text = paste.text.encode()
    if len(text) > MAX_LINKED_BYTES:
        return None
    packed = base64.urlsafe_b64encode(zlib.compress(text, 9)).decode().rstrip("=") if text else ""
    link = Links.of(request).page("/why", package=paste.package, target=paste.target, packed=packed)
    return link if len(link) <= MAX_LINK_CHARS else None


def _unpack(packed: str) -> str:
    damaged = BadInput("this link was cut short or changed; ask for it again, or paste the text")
    stream = zlib.decompressobj()
    try:
        text = stream.decompress(base64.urlsafe_b64decode(packed + "=="), MAX_LINKED_BYTES + 1)
    except (ValueError, zlib.error):
        raise damaged from None
    if not stream.eof:
        raise damaged
    return text.decode(errors="replace")
