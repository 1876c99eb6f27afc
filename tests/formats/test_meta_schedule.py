import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.databases import stream_of, transposed, trial, workload
from tophub_server.core.errors import BadInput
from tophub_server.core.records.keys import freeze
from tophub_server.core.targets import parse_target
from tophub_server.formats import log, meta_schedule
from tophub_server.formats.meta_schedule import RECORD_FILE, WORKLOAD_FILE

WRITERS = {
    "ms_cuda_a100_resnet34": "0.16.dev0",
    "ms_metal_vicuna_may2023": "0.13.dev0",
    "ms_metal_vicuna_june2023": "0.13.dev0",
}


def read(*lines):
    return log.read([b"".join(lines)])


def joined(database):
    texts = [record.text for record in database.records]
    return b"".join(line + b"\n" for line in meta_schedule.join(texts.copy, database.modules.get))


@pytest.mark.parametrize("name", WRITERS)
def test_published_databases_read_with_the_expected_counts_and_their_writer(data, name):
    database = log.read_file(data / "wild" / name)
    assert database.findings == []
    assert json.loads((data / "wild/expected.json").read_text())[name] == {
        "format": database.format,
        "records": len(database.records),
        "failed": sum(record.failed for record in database.records),
        "distinct_keys": len({record.key for record in database.records}),
    }
    assert {record.tvm_version for record in database.records} == {WRITERS[name]}
    assert [record.line for record in database.records[:3]] == [1, 2, 3]
    assert parse_target(database.records[0].target).kind == name.split("_")[1]


@pytest.mark.parametrize("name", WRITERS)
def test_records_and_modules_give_both_files_back_byte_for_byte(data, name):
    folder = data / "wild" / name
    files = tuple((folder / file).read_bytes() for file in (WORKLOAD_FILE, RECORD_FILE))
    assert meta_schedule.split(joined(log.read_file(folder))) == files


def test_a_stored_record_reads_back_without_its_workload():
    database = read(workload("18145756139680033180"), trial())
    (record,) = database.records
    assert meta_schedule.decode(record.text, 1) == record
    assert record.key == ("meta_schedule", "18145756139680033180")
    assert record.config["2 SamplePerfectTile"] == (4, 8)
    assert list(database.modules) == [meta_schedule.module_digest(record)]
    assert meta_schedule.to_json(record)["tuning_record"] == json.loads(trial())[1]


@pytest.mark.parametrize("costs", [[10000000000], [1e10, 1e10], [], None, [None]])
def test_a_trial_without_a_real_cost_has_failed(costs):
    assert read(workload(), trial(costs=costs)).records[0].failed


def test_a_description_survives_storage_but_never_reaches_tvm():
    database = read(workload(described=transposed([1, 1])), trial())
    assert database.records[0].described_key == freeze(transposed([1, 1]))
    assert read(joined(database)).records == database.records
    assert meta_schedule.split(joined(database)) == (workload(), trial())
    assert list(database.modules.values()) == [workload().strip()]


def test_concatenated_databases_keep_each_record_with_its_own_workload():
    stream = workload("1") + trial(0) + workload("2") + workload("3") + trial(1) + trial(0)
    for database in (read(stream), read(*meta_schedule.split(stream))):
        assert [(record.key[1], record.line) for record in database.records] == [
            ("1", 1),
            ("3", 2),
            ("2", 3),
        ]


@pytest.mark.parametrize("broken", [workload("2")[:30] + b"\n", b'["2","AAAA"]\n'])
def test_a_broken_workload_costs_only_its_own_records(broken):
    database = read(workload("1"), broken, workload("3"), trial(0), trial(1), trial(2))
    assert [record.key[1] for record in database.records] == ["1", "3"]
    assert "workload 1, which cannot be read" in database.findings[-1].message


@pytest.mark.parametrize("third", [[], [workload("3")]], ids=["in place of one", "besides"])
def test_a_stray_line_never_moves_a_record_to_another_workload(third):
    database = read(
        workload("1"), b"// note\n", workload("2"), *third, trial(0), trial(1), trial(2)
    )
    assert [record.key[1] for record in database.records] == ["1"]
    assert "a stray line" in database.findings[-1].message


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([trial()], "needs the lines of database_workload.json"),
        ([workload(), trial(1)], "ends at workload 0"),
        ([workload(), trial(-1)], "workload -1"),
        ([workload(), trial(costs=[-1.0])], "negative"),
        ([workload(), trial(arguments=[["TENSOR"]])], "an argument is not"),
        ([workload(), trial().replace(b"[[2,[4,8]]]", b"[[9,1]]")], "instruction 9"),
        ([workload(), b"[0,[1,2]]\n"], "not a MetaSchedule tuning record"),
        ([workload("0x7")], "not a 64-bit number"),
        ([b'["7","not base64!"]\n'], "not base64"),
        ([workload(described=[1])], "template name"),
    ],
)
def test_a_broken_line_names_its_cause(lines, cause):
    database = read(*lines)
    assert database.records == []
    assert cause in database.findings[0].message


@given(st.data())
def test_damage_anywhere_is_bad_input_and_nothing_worse(draws):
    lines = [workload(described=transposed([0, 0])), trial()]
    which = draws.draw(st.integers(0, 1))
    at = draws.draw(st.integers(0, len(lines[which]) - 1))
    patch = draws.draw(st.sampled_from([b"", b"[", b"]", b'"', b"null,", b"{}", b"\xff", b"1e999"]))
    lines[which] = lines[which][:at] + patch + lines[which][at + 1 :]
    database = read(*lines)
    assert database.records or database.findings


def test_each_file_may_be_saved_in_its_own_way_and_either_names_the_database(tmp_path):
    (tmp_path / WORKLOAD_FILE).write_bytes(workload().decode().strip().encode("utf-16"))
    zipped = tmp_path / f"{RECORD_FILE}.gz"
    zipped.write_bytes(gzip.compress(b"\xef\xbb\xbf" + trial().replace(b"\n", b"\r\n")))
    for path in (tmp_path, tmp_path / WORKLOAD_FILE, zipped):
        assert log.read_file(path).records == read(workload(), trial()).records


def test_half_a_database_names_the_missing_file(tmp_path):
    (tmp_path / RECORD_FILE).write_bytes(trial())
    with pytest.raises(BadInput, match=f"{WORKLOAD_FILE}: No such file"):
        stream_of(tmp_path)
