import gzip
import json
import lzma

import pytest

from tests.support.databases import stream_of
from tests.support.trials import layers, trial
from tophub_server.core.errors import BadInput, TooLarge
from tophub_server.formats import autotvm, text
from tophub_server.formats.log import read, read_file

CLEAN = layers(3)
SAVED = {
    "bom": b"\xef\xbb\xbf" + CLEAN,
    "joined files with boms": b"".join(b"\xef\xbb\xbf" + x for x in CLEAN.splitlines(True)),
    "crlf": CLEAN.replace(b"\n", b"\r\n"),
    "cr": CLEAN.replace(b"\n", b"\r"),
    "no last newline": CLEAN.rstrip(),
    "padding": CLEAN.replace(b"\n", b" \t\n") + b"\n  \n# caf\xe9\n",
    "gzip": gzip.compress(CLEAN),
    "two gzip members": gzip.compress(CLEAN[:99]) + gzip.compress(CLEAN[99:]),
    "gzipped utf-16": gzip.compress(CLEAN.decode().encode("utf-16")),
    **{
        name: CLEAN.decode().encode(name) for name in ("utf-16", "utf-16-be", "utf-16-le", "utf-32")
    },
}


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize("size", [1, 7, 1 << 20])
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, size):
    log = read(SAVED[name][start : start + size] for start in range(0, len(SAVED[name]), size))
    assert log.findings == []
    assert [(r.line, r.text) for r in log.records] == list(enumerate(CLEAN.splitlines(), 1))


def test_real_logs_read_with_their_known_counts(data):
    for name, expected in json.loads((data / "wild/expected.json").read_text()).items():
        log = read_file(data / "wild" / name)
        assert log.findings == []
        assert {
            "format": log.format,
            "records": len(log.records),
            "failed": sum(record.failed for record in log.records),
            "distinct_keys": len({record.legacy_key or record.key for record in log.records}),
        } == expected, name


def test_writing_a_record_gives_the_line_that_tvm_wrote(data):
    for path in (data / "tvm-0.19/samples/autotvm-llvm.log", data / "tophub/cuda_v0.10.log"):
        for record in read_file(path).records:
            assert json.loads(autotvm.encode(record)) == json.loads(record.text)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (trial()[:80], "not valid JSON"),
        (trial(cost=float("nan")), "a cost is NaN"),
        (trial(cost=float("inf")), "a cost is inf"),
        (trial(cost=-1), "a cost is -1"),
        (trial(cost="fast"), "$.result"),
        (trial(target="llvm -a=1 -a=2"), "-a is given twice"),
        (trial(["t", {"a": 1}]), "a dict cannot be part of a key"),
        (trial(entity=[["tile", "xx", 1]]), "$.config.entity"),
        (trial().replace(b'"config"', b'"conf"'), "`config`"),
        (trial().replace(b"epyc", b"\xff"), "UTF-8"),
        (trial().replace(b"{}", b"[" * 5000 + b"]" * 5000), "nested too deep"),
        (b"[" * 100_000, "nested too deep"),
        (b"42", "no AutoTVM, Ansor or MetaSchedule record"),
        (b'{"i": [["[]", "llvm"], [[], []]], "r": [[1], 0, 0, 0], "v": "v0.6"}', "Ansor's"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_line_is_reported_with_its_number_and_cause(line, cause):
    log = read([b"# comment\n" + trial() + line.rstrip() + b"\n" + trial()])
    assert [record.line for record in log.records] == [2, 4]
    [finding] = log.findings
    assert (finding.code, finding.severity, finding.line) == ("unreadable_line", "error", 3)
    assert cause in finding.message


def test_a_pickled_line_is_refused_by_name(data):
    [finding] = read_file(data / "tvm-0.19/samples/autotvm-pickle.log").findings
    assert "pickled record" in finding.message


def test_a_damaged_first_workload_gives_no_record_to_the_second(data):
    folder = data / "tvm-0.19/samples/metaschedule"
    assert read_file(folder).records
    log = read([b"x" + stream_of(folder)])
    assert (log.format, log.records) == ("meta_schedule", [])


def test_a_last_line_cut_anywhere_is_a_warning():
    for length in range(1, len(trial()) - 1):
        log = read([CLEAN + trial()[:length]])
        assert [(f.severity, f.line) for f in log.findings] == [("warning", 4)]


def test_a_file_that_is_no_log_is_given_up_early():
    def endless():
        while True:
            yield b"not a record\n" * 100

    with pytest.raises(BadInput, match="no tuning log; line 1"):
        read(endless())


def test_limits_count_unzipped_bytes():
    with pytest.raises(TooLarge):
        list(text.unpacked([gzip.compress(bytes(10_000_000))], limit=1_000_000))
    with pytest.raises(TooLarge, match="line 4 is longer"):
        read([CLEAN, *[b"x" * (1 << 20)] * 17])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (gzip.compress(CLEAN)[:-9], "cut short"),
        (gzip.compress(CLEAN)[:-8] + bytes(8), "damaged"),
    ],
    ids=["cut", "checksum"],
)
def test_an_archive_that_cannot_be_read_says_why(content, cause):
    with pytest.raises(BadInput, match=cause):
        read([content])


def test_another_kind_of_archive_is_told_what_a_log_may_be():
    log = read([lzma.compress(CLEAN)])
    assert (log.records, "plain or gzipped" in log.findings[0].message) == ([], True)
