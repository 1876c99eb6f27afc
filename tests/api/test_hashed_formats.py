"""Ansor and MetaSchedule packages, from import to pull, through the server and the command."""

import json
import subprocess

import pytest

from tests.support.databases import ansor, stream_of, transposed, trial, workload
from tests.support.servers import tophub
from tophub_server.formats import log
from tophub_server.formats.meta_schedule import RECORD_FILE, WORKLOAD_FILE

SHAPES = [[1, 512], [1000, 512], [1, 1000]]
DATABASES = ["ms_cuda_a100_resnet34", "ms_metal_vicuna_may2023", "ms_metal_vicuna_june2023"]

LOAD_IN_TVM_019 = """
import json, sys
from tvm import auto_scheduler, meta_schedule
trials = list(auto_scheduler.load_records(sys.argv[1]))
database = meta_schedule.database.JSONDatabase(work_dir=sys.argv[2], allow_missing=False)
schedules = [each.as_measure_candidate().sch for each in database.get_all_tuning_records()]
looked_up, _ = auto_scheduler.measure_record.load_record_from_string(sys.argv[3])
print(json.dumps([len(trials), len(schedules), looked_up.task.workload_key]))
"""


def finding(result, code):
    return next(each for each in result["findings"] if each["code"] == code)


def ask(api, package, structural_hash, target="llvm", **more):
    query = {"target": target, "workload": ["meta_schedule", structural_hash], **more}
    response = api.http.post("/v1/lookup", json={"package": package, "queries": [query]})
    return response.json()["results"][0]


@pytest.mark.parametrize("name", DATABASES)
def test_an_imported_database_is_pulled_byte_for_byte(server, data, tmp_path, name):
    folder = tmp_path / f"{name}_v0.01"
    folder.symlink_to(data / "wild" / name)
    (version,) = json.loads(server.cli("import", folder, "--json").stdout)["versions"]
    assert (
        version["records"] == json.loads((data / "wild/expected.json").read_text())[name]["records"]
    )
    assert server.cli("pull", name, "-o", tmp_path / "out").returncode == 0
    for file in (WORKLOAD_FILE, RECORD_FILE):
        assert (tmp_path / "out" / file).read_bytes() == (folder / file).read_bytes()


@pytest.mark.parametrize("name", ["ansor03_cuda_resnet18.json", "ansor06_cuda_droplet.log"])
def test_an_imported_ansor_log_is_kept_byte_for_byte_and_serves_its_best(api, data, name):
    path = data / "wild" / name
    assert api.upload("wild", path, version="v0.01").status_code == 201
    assert api.get("/tophub/wild_v0.01.log").content == path.read_bytes()
    best = min(log.read_file(path).records, key=lambda record: record.cost)
    result = api.lookup("wild", "cuda", best.key)
    assert (result["status"], result["source"]["line"]) == ("hit", best.line)
    assert result["record"] == json.loads(best.text)


def test_what_is_uploaded_and_pulled_loads_in_the_tvm_that_wrote_it(
    server, data, legacy_python, tmp_path
):
    samples = data / "tvm-0.19/samples"
    for package, source in (("ansor-019", "ansor.json"), ("meta-019", "metaschedule")):
        assert server.cli("upload", samples / source, "--package", package).returncode == 0
        assert server.cli("pull", package, "-o", tmp_path / package).returncode == 0
    key = log.read_file(samples / "ansor.json").records[0].key
    record = json.dumps(server.lookup("ansor-019", "llvm", key)["record"])
    command = [legacy_python, "-c", LOAD_IN_TVM_019, tmp_path / "ansor-019", tmp_path / "meta-019"]
    loaded = subprocess.run([*command, record], capture_output=True, text=True)
    assert loaded.returncode == 0, loaded.stderr
    trials, schedules, workload_key = json.loads(loaded.stdout)
    assert (trials, schedules, json.loads(workload_key)[0]) == (2, 2, key[1])


def test_uploads_merge_and_each_record_keeps_its_own_workload(api):
    api.upload("team", workload("1") + workload("2") + trial(0, [0.5]) + trial(1, [0.5]))
    api.upload(
        "team", workload("3") + workload("2") + trial(0, [0.3]) + trial(1, [0.2]) + trial(1, [0.1])
    )
    pulled = log.read([api.get("/tophub/team_v0.02.log").content])
    costs = {record.key[1]: record.cost for record in pulled.records}
    assert (costs, len(pulled.modules)) == ({"1": 0.5, "2": 0.1, "3": 0.3}, 3)
    for record in pulled.records:
        assert ask(api, "team", record.key[1])["source"]["line"] == record.line
    summary = api.get("/v1/packages/team/diff", **{"from": "v0.01", "to": "v0.02"}).json()[
        "summary"
    ]
    assert summary == {"added": 1, "removed": 0, "changed": 1, "rekeyed": 0, "unchanged": 1}


def test_an_upload_can_name_the_model(api):
    api.upload("team", workload() + trial(), model="epyc").raise_for_status()
    assert ask(api, "team", "7")["record"]["tuning_record"][2]["model"] == "epyc"


@pytest.mark.parametrize("prefix", [[], ["ansor"]])
def test_an_ansor_hash_that_changed_is_a_miss_that_says_so(api, prefix):
    api.upload("team", ansor(["aaaa", *SHAPES]))
    assert api.lookup("team", "llvm", [*prefix, "aaaa", *SHAPES])["status"] == "hit"
    result = api.lookup("team", "llvm", [*prefix, "bbbb", *SHAPES])
    assert (result["status"], result["record"]) == ("miss", None)
    assert "same shapes, another hash" in finding(result, "near_miss")["message"]


@pytest.mark.parametrize("costs", [[10000000000], [], None])
def test_a_workload_that_was_never_built_is_a_miss_with_failed_trial(api, costs):
    api.upload("team", workload() + trial(costs=costs), version="v0.01").raise_for_status()
    result = ask(api, "team", "7")
    assert result["status"] == "miss"
    assert finding(result, "failed_trial")


def test_a_lookup_respects_the_target(api):
    gpus = [{"kind": kind, "keys": [kind, "gpu"]} for kind in ("cuda", "metal")]
    api.upload("team", workload() + trial(0, [0.2], gpus[0]) + trial(0, [0.1], gpus[1]))
    assert ask(api, "team", "7", "cuda")["record"]["tuning_record"][1] == [0.2]
    assert finding(ask(api, "team", "7", "llvm"), "other_target")


def test_a_described_convolution_misses_by_the_name_of_a_field(api):
    api.upload("team", workload("1", described=transposed([0, 0])) + trial())
    near = finding(ask(api, "team", "2", described=transposed([1, 1])), "near_miss")
    assert near["fields"] == [{"name": "output_padding", "stored": [0, 0], "asked": [1, 1]}]


def test_the_published_pair_differs_by_two_hashes_on_the_server_and_off_it(api, data):
    may, june = (data / "wild" / name for name in DATABASES[1:])
    for version, folder in (("v0.01", may), ("v0.02", june)):
        api.upload("vicuna", stream_of(folder), version=version).raise_for_status()
    stored = api.get("/v1/packages/vicuna/diff", **{"from": "v0.01", "to": "v0.02"}).json()
    for diff in (stored, json.loads(tophub("diff", may, june, "--json").stdout)):
        assert diff["summary"] == {
            "added": 0,
            "removed": 0,
            "changed": 0,
            "rekeyed": 2,
            "unchanged": 2,
        }
    assert "0.13.dev0" in api.get("/v1/packages/vicuna/versions/v0.02").text


@pytest.mark.parametrize(
    ("name", "failed", "others"),
    [
        ("ansor06_cuda_droplet.log", 41, {"shadowed"}),
        ("ms_cuda_a100_resnet34", 15, {"shadowed", "renamed_instruction"}),
    ],
)
def test_lint_counts_the_failed_trials_and_finds_no_error(data, name, failed, others):
    ran = tophub("lint", data / "wild" / name, "--json")
    codes = [each["code"] for each in json.loads(ran.stdout)["findings"]]
    assert (ran.returncode, codes.count("failed_trial")) == (0, failed)
    assert set(codes) - {"failed_trial", "other_release"} <= others
