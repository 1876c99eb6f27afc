"""Programs that follow the docs of the last release keep working."""

import inspect
import io
import json
import shlex

import pytest
import typer.main

from tests.support.client_logs import new_package
from tests.support.servers import Server, tophub
from tests.support.trials import TARGET, codes, layers, transposed, trial
from tophub_server.cli import app
from tophub_server.client import Client, NotCached, ServerError, Spool, TopHubError, Unreachable

OLD_KEY = trial(transposed(output_padding=None))
QUERY = {"target": TARGET, "workload": transposed()}


@pytest.fixture
def package():
    return new_package()


@pytest.fixture
def run(server, tmp_path):
    """Runs a command line in a folder of its own, and returns its JSON."""

    def run(line, status=0):
        done = tophub(*shlex.split(line), "--json", env=server.env, cwd=tmp_path)
        assert done.returncode == status, done.stdout + done.stderr
        return json.loads(done.stdout)

    return run


def test_an_old_log_is_linted_migrated_and_audited(run, tmp_path):
    (tmp_path / "old.log").write_bytes(OLD_KEY)
    warning = f"Cannot find config for target={TARGET}, workload={tuple(transposed())}. A fallback"
    (tmp_path / "build.txt").write_text(warning + " configuration is used.\n")
    assert "stale_signature" in codes(run("lint old.log --for-tvm 0.19", status=1))
    run("migrate old.log -o rekeyed.log")
    run("lint rekeyed.log")
    run("diff old.log rekeyed.log --fail-on rekeyed", status=1)
    (result,) = run("audit build.txt --against old.log --junit report.xml", status=1)["results"]
    assert (result["cause"], result["line"]) == ("older_key", 1)
    run("audit build.txt --against old.log --allow older_key")
    asked = f"--target '{TARGET}' --workload '{json.dumps(transposed())}'"
    assert run(f"lookup old.log {asked} --prefer device --same-model")["status"] == "migrated"


def test_a_draft_is_reviewed_promoted_and_taken_back(run, server, package, tmp_path):
    server.upload(package, layers(2)).raise_for_status()
    (tmp_path / "tuning.log").write_bytes(layers(3, cost=0.005))
    run(f"upload tuning.log --package {package} --draft nightly --model epyc --message faster")
    run(f"diff {package} {package}@draft:nightly --fail-on lost,slower:10%")
    assert run(f"draft promote {package} nightly")["version"] == "v0.02"
    assert run(f"retire {package} --line 3 --reason wrong --measurement")["version"] == "v0.03"
    assert run(f"revert {package} --to v0.01 --reason 'wrong board'")["version"] == "v0.04"
    assert run(f"yank {package}@v0.02 --reason throttled --withdraw")["yanked"] == "throttled"
    assert "throttled" in str(run(f"events {package}")["events"])
    run(f"pull {package}@v0.01 -o pulled.log")
    assert (tmp_path / "pulled.log").read_bytes() == layers(2)


@pytest.mark.parametrize(
    "line",
    [
        "build m.onnx -o m.so --package a --package b --target llvm --threads 2 --shape x=1x64",
        "tune m.onnx --package p --minutes 0 --draft d --target llvm --threads 1 --shape x=1"
        " --jobs 1 --timeout 9 --json",
        "tune --misses --package p --engine legacy --python py --rpc board:9090 --device rk3399",
        "tune --misses --package p --on-server",
        "misses --limit 5 --state given_up --tasks tasks.jsonl",
        "validate p --line 1 --engine legacy --python py --rpc h:1 --device-model m --listing"
        " --vta-config c.json -j 1 --timeout 9 --memory 9 --seed 1 --journal j --strict",
        "validate p --pack check.pyz --pack-arch sm_87 --on-server --templates t.toml",
        "lookup p --target llvm --workload w --suggest",
        "migrate a.log -o a.log --overwrite-input",
        "port p --target llvm -o ported --model m.json --fuse bias+relu",
        "sync cuda@v0.09 --for-tvm 0.7 --offline --folder f --with team",
        "upload a.log -p p -m why --replace --validate --force",
        "import folder --message why --force",
        "export -o tophub.archive",
        "draft discard p d --reason why",
        "retire p --line 1 --undo",
        "yank p@v0.01 --undo",
        "serve --host 127.0.0.1 --port 8001 --workers 4 --no-starter",
        "worker --backend cpu --backend vta --jobs 1",
        "token create ci --package team-* --drafts-only",
        "token revoke ci",
    ],
)
def test_a_documented_command_line_is_still_accepted(line):
    command, words = typer.main.get_command(app), line.split()
    while hasattr(command, "get_command"):
        command = command.get_command(typer.Context(command), words.pop(0))
    assert command.make_context("tophub", words).args == []


def test_a_lookup_over_http_has_its_documented_fields(server, package):
    server.upload(package, OLD_KEY, version="v0.01").raise_for_status()
    options = {"prefer": "device", "same_model": True, "suggest": True, "missing_ok": True}
    result = server.lookup([new_package(), package], **QUERY, **options, count=False)
    assert (result["status"], result["match"], result["fit"]) == ("migrated", "model", "own")
    assert {"package": package, "version": "v0.01", "line": 1}.items() <= result["source"].items()
    assert result["record"]["input"][2] == transposed()[1:]
    assert (result["searched"], result["verdicts"]) == ([f"{package}@v0.01"], [])
    assert {"signature_mismatch", "no_package"} <= set(codes(result))
    asked = {"target": TARGET, "workload": json.dumps(transposed(9)), "package": package}
    missed = server.get("/v1/lookup", **asked, suggest=True).json()
    assert "near_miss" in codes(missed) and missed["suggestion"]["measured"] is False


def test_tvm_and_monitors_find_their_addresses(server, package):
    server.upload(package, OLD_KEY, version="v0.01").raise_for_status()
    assert server.get(f"/tophub/{package}_v0.01.log").content == OLD_KEY
    for channel in ("/tophub/for/0.19", "/tophub/for/0.19/with/starter-cpu"):
        lines = server.get(f"{channel}/{package}_v0.01.log").text.splitlines()
        assert transposed()[1:] in [json.loads(line)["input"][2] for line in lines]
    for route in ("/healthz", "/openapi.json", "/v1/workers", f"/v1/packages/{package}/logs"):
        assert server.http.head(route).status_code == 200, route
    assert "tophub_request_seconds" in server.get("/metrics").text


def test_the_python_client_publishes_reviews_and_reads(server, package, tmp_path):
    client = Client(server.url, server.token, timeout=30, retries=0, cache=tmp_path)
    assert client.import_log(package, "v0.01", OLD_KEY, message="old")["version"] == "v0.01"
    (result,) = client.lookup([QUERY], package=package, prefer="device", count=False)
    assert result["status"] == "migrated"
    assert client.download(package) == OLD_KEY != client.download(package, for_tvm="0.19")

    spool = Spool(client, package, folder=tmp_path, message="tuned", model="epyc", draft="nightly")
    spool.add(layers(2))
    assert spool.send()["version"] == "draft:nightly" and len(client.drafts(package)) == 1
    assert client.promote(package, "nightly", message="good", force=False)["version"] == "v0.02"
    assert [entry["kind"] for entry in client.diff(package, "v0.01", "v0.02")["entries"]] == [
        "added",
        "added",
    ]
    client.retire(f"{package}@v0.02", 2, "wrong", measurement=False)
    assert [finding["code"] for finding in client.refuted(f"{package}@v0.02")] == ["refuted"]
    client.unretire(f"{package}@v0.02", 2, "right after all")
    assert client.yank(f"{package}@v0.02", "hot", withdraw=False)["yanked"] == "hot"
    assert not client.unyank(f"{package}@v0.02")["yanked"]
    assert client.revert(package, "v0.01", reason="back")["records"] == 1
    assert len(client.events(package, limit=2)["events"]) == 2

    secret = client.create_token(package, [package], drafts_only=True)["token"]
    with pytest.raises(ServerError) as refusal:
        Client(server.url, secret).upload(package, layers(3))
    assert refusal.value.status == 403 and refusal.value.problem["detail"]
    assert issubclass(NotCached, Unreachable) and issubclass(Unreachable, TopHubError)


def test_misses_are_listed_and_an_archive_moves_to_another_server(tmp_path):
    with (
        Server(tmp_path / "a", "--no-starter") as old,
        Server(tmp_path / "b", "--no-starter") as new,
    ):
        client, moved = (Client(each.url, each.token, cache=False) for each in (old, new))
        client.upload("team", layers(1))
        client.lookup([QUERY | {"calls": 3, "name": "layer"}], package="team")
        (miss,) = client.misses(limit=10, state="open")["misses"]
        client.set_miss_state(miss["id"], "given_up", "no time")
        moved.restore(io.BytesIO(b"".join(client.export())))
        assert moved.download("team") == layers(1)
        assert len(moved.misses(state="given_up")["misses"]) == 1


def test_the_database_takes_its_documented_arguments(server):
    from tophub_server.integrations.meta_schedule import (
        Database,
        LockError,
        MissingSchedule,
        compile_model,
    )

    options = {"suggest": True, "draft": "d", "lock": None, "port": False, "target": "llvm"}
    client = Client(server.url, cache=False)
    database = Database(["a", "b"], client=client, strict="convolutions", allow=["*"], **options)
    assert (database.outcomes, database.get_all_tuning_records(), len(database)) == ([], [], 1)
    assert database.flush() and "0 missed" in database.summary()
    inspect.signature(compile_model).bind(module=None, target="native", database=database)
    assert issubclass(LockError, TopHubError) and issubclass(MissingSchedule, TopHubError)
