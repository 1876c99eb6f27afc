"""An audit as JUnit XML, which CI systems show as test results."""

import re
from collections.abc import Collection, Sequence
from xml.etree import ElementTree

from tophub_server.core.audit import Audited, BuildLog

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def encode(log: BuildLog, audited: Sequence[Audited], allowed: Collection[str] = ()) -> bytes:
    """Writes a failed case for each fallback, or a skipped one if it is harmless or `allowed`."""
    suite = ElementTree.Element("testsuite", name="tophub audit")
    for item in audited:
        fallback = item.fallback
        case = _case(
            suite,
            fallback.target or "build",
            repr(fallback.key) if fallback.target else fallback.name,
        )
        outcome = "failure" if item.fails(allowed) else "skipped"
        _outcome(case, outcome, item.cause.name, item.cause.title, "\n".join(item.details))
    for finding in log.findings:
        name = f"line {finding.line}" if finding.line else "every fallback is named"
        _outcome(_case(suite, "build", name), "failure", finding.code, finding.message, "")
    if len(suite) == 0:
        # Many CI systems take a report without cases for a broken run.
        _case(suite, "build", "no operator fell back")
    suite.set("tests", str(len(suite)))
    suite.set("failures", str(len(suite.findall("*/failure"))))
    suite.set("skipped", str(len(suite.findall("*/skipped"))))
    suite.set("errors", "0")
    root = ElementTree.Element("testsuites", suite.attrib)
    root.append(suite)
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return document + b"\n"


def _case(suite: ElementTree.Element, group: str, name: str) -> ElementTree.Element:
    return ElementTree.SubElement(suite, "testcase", classname=_clean(group), name=_clean(name))


def _outcome(case: ElementTree.Element, tag: str, kind: str, message: str, text: str) -> None:
    ElementTree.SubElement(case, tag, type=kind, message=_clean(message)).text = _clean(text)


def _clean(text: str) -> str:
    """XML cannot hold control characters, even escaped."""
    return _NOT_XML.sub("\ufffd", text)
