"""The forms that change a package. Each asks for a reason on a page of its own, and then acts."""

import hmac
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import RedirectResponse

from tophub_server.core.errors import BadInput
from tophub_server.core.findings import Finding
from tophub_server.core.versions import DraftName, parse_version
from tophub_server.dashboard.documents.records import record_summary
from tophub_server.dashboard.links import Links, changed
from tophub_server.dashboard.rendering import render
from tophub_server.dashboard.site import Form, Served, Site, refuse_other_sites
from tophub_server.service.access import Caller
from tophub_server.service.app import Service
from tophub_server.service.errors import Conflict, Forbidden, NotFound, Refused
from tophub_server.service.publishing.transaction import checked_reason
from tophub_server.store.drafts import Draft
from tophub_server.store.versions import Version

router = APIRouter(prefix="/packages/{package}/versions/{version}")


@dataclass(frozen=True)
class Subject:
    """What a form's address names."""

    package: str
    version: str
    action: str
    line: int = 0
    seen: str = ""
    """The SHA-256 of the draft as its reviewer saw it."""

    def draft(self, service: Service) -> Draft:
        name = parse_version(self.version)
        if not isinstance(name, DraftName):
            raise NotFound(f"{self.package}@{name} is no draft")
        return service.catalog.draft(self.package, name.name)

    def published(self, service: Service) -> Version:
        return service.catalog.version(self.package, self.version)


def _carry_out(service: Service, subject: Subject, by: Caller, reason: str, option: bool) -> None:
    """`option` says whether the form's one checkbox is ticked."""
    drafts, withdrawals = service.drafts, service.withdrawals
    match subject.action:
        case "promote":
            draft = subject.draft(service)
            if subject.seen not in ("", drafts.preview(draft).version.sha256):
                raise Conflict(
                    "the draft or its package has changed since you saw it; review it again"
                )
            drafts.promote(draft, by.name, reason, force=option)
        case "discard":
            drafts.discard(subject.draft(service), by, reason)
        case "yank":
            withdrawals.yank(subject.published(service), reason, by.name, option)
        case "revert":
            withdrawals.revert(subject.published(service), reason, by.name)
        case "retire":
            withdrawals.retire(subject.published(service), subject.line, reason, by.name, option)


class Action(NamedTuple):
    verb: str
    effect: str
    option: str = ""
    is_for_drafts: bool = False


ACTIONS = {
    "promote": Action(
        "Promote",
        "If the gate lets them through, the draft's records become the next version, "
        "and every build that names no version gets them.",
        "Publish despite errors and doubtful costs",
        is_for_drafts=True,
    ),
    "discard": Action("Discard", "The draft goes, and that cannot be undone.", is_for_drafts=True),
    "yank": Action(
        "Yank",
        "Only builds that name this version will get it. `tophub yank --undo` takes that back.",
        "Also withdraw the records that later versions inherited from it",
    ),
    "revert": Action(
        "Revert to", "This version's records are published again, as the newest version."
    ),
    "retire": Action(
        "Retire",
        "The schedule is no longer served from any version of the package, and the runner-up "
        "takes its place. `tophub retire --undo` takes that back.",
        "Only its cost is wrong: take this schedule again when it is measured anew",
    ),
}
Named = Annotated[Subject, Depends()]


@router.get("/{action}")
def ask(request: Request, site: Served, subject: Named) -> Response:
    _action(subject)
    site.service.catalog.refresh()
    if site.visitor(request) is None:
        return RedirectResponse(Links.of(request).page("/login", next=changed(request.url)), 303)
    _writer(request, site, subject)
    return _confirmation(request, site, subject)


@router.post("/{action}")
def act(request: Request, site: Served, subject: Named, form: Form) -> Response:
    refuse_other_sites(request)
    _action(subject)
    site.service.catalog.refresh()
    caller = _writer(request, site, subject)
    if not hmac.compare_digest(form.get("key", "").encode(), site.form_key(request).encode()):
        raise Forbidden("this form was not made for you by this server; open its page again")
    reason = form.get("reason", "")
    try:
        _carry_out(site.service, subject, caller, checked_reason(reason), "option" in form)
    except (BadInput, Refused) as error:
        findings = error.findings if isinstance(error, Refused) else ()
        return _confirmation(request, site, subject, reason, str(error), findings)
    is_left = subject.package in site.service.catalog.packages(even_drafted=True)
    links = Links.of(request)
    return RedirectResponse(links.package(subject.package) if is_left else links.page("/"), 303)


def _action(subject: Subject) -> Action:
    if subject.action not in ACTIONS:
        raise NotFound("there is no such page")
    return ACTIONS[subject.action]


def _writer(request: Request, site: Site, subject: Subject) -> Caller:
    caller = site.visitor(request)
    if caller is None:
        raise Forbidden(f"sign in with a token that may write to {subject.package[:80]}")
    if subject.action == "discard":
        caller.require_draft(subject.package)
    else:
        caller.require_write(subject.package)
    return caller


def _confirmation(
    request: Request,
    site: Site,
    subject: Subject,
    reason: str = "",
    error: str = "",
    findings: Sequence[Finding] = (),
) -> Response:
    service, action, record = site.service, _action(subject), None
    if action.is_for_drafts:
        name = str(DraftName(subject.draft(service).name))
    else:
        version = subject.published(service)
        name = str(version.number)
        if subject.action == "retire":
            record = record_summary(
                site.library, version, site.library.entry(version, subject.line)
            )
    context = {
        "package": subject.package,
        "version": name,
        "record": record,
        "action": action,
        # The address names the version that is shown, even if "newest" moves on meanwhile.
        "address": Links.of(request).action(
            subject.package, name, subject.action, line=subject.line or None, seen=subject.seen
        ),
        "key": site.form_key(request),
        "reason": reason,
        "error": error,
        "findings": [finding.to_json() for finding in findings[:50]],
    }
    return render(request, "confirm.html", context, 422 if error else 200)
