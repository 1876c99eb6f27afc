"""What every log format must do, the toy one included, which is added by its declaration alone."""

import gzip
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import databases, trials
from tests.support.toy_format import Toy
from tophub_server.core.records.traits import DECLARED
from tophub_server.core.targets import parse_target
from tophub_server.formats import FORMATS, declare
from tophub_server.formats.log import Reader, read


class Sample(NamedTuple):
    head: bytes
    """What has to come before the records."""
    trial: object
    """Makes the line of one workload's trial from a cost and a tile."""


SAMPLES = {
    "autotvm": Sample(b"", lambda cost, tile: trials.trial(cost=cost, tile=tile, target="llvm")),
    "ansor": Sample(b"", lambda cost, tile: databases.ansor(["a", [1, 8]], cost, factor=tile)),
    "meta_schedule": Sample(
        databases.workload(), lambda cost, tile: databases.trial(0, [cost], tile=(tile, 8))
    ),
    "toy": Sample(b"", lambda cost, tile: f"toy abc llvm unknown {tile} {cost}\n".encode()),
}


@pytest.fixture(scope="module", autouse=True)
def _toy():
    declare(Toy())
    yield
    del FORMATS["toy"], DECLARED["toy"]


@pytest.fixture(scope="module", params=SAMPLES)
def name(request):
    return request.param


def log_of(name, *costs_and_tiles):
    head, trial = SAMPLES[name]
    return head + b"".join(trial(*each) for each in costs_and_tiles)


def test_every_declared_format_has_a_sample():
    assert set(FORMATS) == set(SAMPLES)


def test_a_log_is_detected_however_it_was_saved(name):
    clean = log_of(name, (0.5, 2), (0.25, 4))
    for saved in (clean, gzip.compress(clean.decode().replace("\n", "\r\n").encode("utf-16"))):
        log = read([saved])
        assert (log.format, log.findings) == (name, [])
        assert [(record.line, record.cost) for record in log.records] == [(1, 0.5), (2, 0.25)]


def test_records_are_read_back_from_their_text_and_from_what_is_written(name):
    log, log_format = read([log_of(name, (0.5, 2), (0.25, 4))]), FORMATS[name]
    assert [log_format.decode(record.text, 0) for record in log.records] == log.records
    written = log_format.write(
        lambda: [record.text for record in log.records], log.modules.__getitem__
    )
    assert read([b"\n".join(written)]).records == log.records


def test_retargeting_changes_the_target_alone(name):
    [record] = read([log_of(name, (0.5, 2))]).records
    target = parse_target(record.target).edited({"model": "m1"})
    moved = FORMATS[name].decode(FORMATS[name].retargeted(record, target).text, 0)
    assert parse_target(moved.target).model == "m1"
    assert (moved.key, moved.config, moved.costs) == (record.key, record.config, record.costs)


@pytest.mark.parametrize("other", SAMPLES)
def test_a_line_of_another_format_is_a_finding(name, other):
    log = read([log_of(name, (0.5, 2)) + SAMPLES[other].trial(0.25, 4)])
    assert (len(log.records), len(log.findings)) == ((2, 0) if name == other else (1, 1))


def unaccounted_lines(name, content):
    """How many more lines with text there are than records, attachments and findings."""
    log = read([content])
    texts = (line.removeprefix(b"\xef\xbb\xbf").strip() for line in content.splitlines())
    lines = sum(bool(text) and not text.startswith(b"#") for text in texts)
    return lines - len(log.records) - len(log.findings) - SAMPLES[name].head.count(b"\n")


@given(noise=st.binary(max_size=40), place=st.floats(0, 1))
def test_every_line_of_any_bytes_is_a_record_or_a_finding(name, noise, place):
    line = SAMPLES[name].trial(0.5, 2)
    cut = int(place * len(line))
    content = log_of(name, (0.25, 4)) + line[:cut] + noise + line[cut:] + line
    assert unaccounted_lines(name, content) == 0


def test_a_line_that_is_dropped_in_silence_is_noticed(name, monkeypatch):
    monkeypatch.setattr(Reader, "_report", lambda *_: None)
    assert unaccounted_lines(name, log_of(name, (0.25, 4)) + b"oops\n") == 1


@given(st.lists(st.tuples(st.sampled_from([0.5, 0.25, 0.125, -1.0]), st.sampled_from([2, 4]))))
def test_ruling_out_losers_keeps_every_new_best_and_every_broken_line(name, tried):
    lines = [SAMPLES[name].trial(*each).strip() for each in tried]
    wanted, best = set(), float("inf")
    for index, line in enumerate(lines):
        costs = [record.cost for record in read([SAMPLES[name].head + line]).records]
        if not costs or costs[0] < best:
            wanted.add(index)
        best = min([best, *costs])
    assert wanted <= set(FORMATS[name].contenders({}, lines))


def test_a_log_is_uploaded_looked_up_compared_and_downloaded(name, api):
    api.upload("p", log_of(name, (0.5, 2), (0.25, 4))).raise_for_status()
    version = api.upload("p", log_of(name, (0.125, 8))).json()
    assert (version["format"], version["records"]) == (name, 1)
    [record] = read([api.get("/tophub/p_v0.02.log").content]).records
    result = api.lookup("p", record.target, record.key)
    assert (result["status"], result["source"]["version"]) == ("hit", "v0.02")
    [entry] = api.get("/v1/packages/p/diff", **{"from": "v0.01"}).json()["entries"]
    assert (entry["kind"], entry["cost_ratio"]) == ("changed", 0.5)
    assert "v0.02" in api.get("/packages/p").text
