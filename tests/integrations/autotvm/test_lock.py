import json

import pytest

from tests.support.client_layers import DENSE, X86, dense
from tests.support.client_logs import new_package
from tests.support.faulty import HANG_UP
from tests.support.servers import Server
from tophub_server.client.files import digest


@pytest.fixture
def lock(tmp_path):
    return tmp_path / "tophub.lock"


@pytest.fixture
def package(server):
    name = new_package()
    server.upload(name, dense(tile=4)).raise_for_status()
    return name


@pytest.fixture
def build(tvm019, client, package, lock):
    usual = {"client": client, "package": package, "lock": lock, **DENSE}
    return lambda **options: tvm019("build", **usual | options)


def test_a_locked_build_is_repeated_after_the_package_moves_on(build, server, package, lock):
    first, written = build(), lock.read_bytes()
    version = server.get(f"/v1/packages/{package}/versions/v0.01").json()
    pinned = json.loads(written)["versions"][package]
    assert pinned == {"version": "v0.01", "sha256": version["sha256"]}
    server.upload(package, dense(cost=0.1, tile=8)).raise_for_status()
    assert build()["value"] == first["value"] != build(lock=None)["value"]
    assert lock.read_bytes() == written


def test_without_a_package_the_lock_pins_what_the_server_searches(build, client, tmp_path, lock):
    with Server(tmp_path / "server", "--no-starter", fallback_packages="team") as own:
        own.upload("llvm", dense(tile=4)).raise_for_status()
        own.upload("team", dense("dense_pack.x86", cost=0.01)).raise_for_status()
        options = {"client": client | {"url": own.url}, "package": None}
        first = build(**options)
        own.upload("llvm", dense(cost=0.1, tile=8)).raise_for_status()
        assert build(**options)["value"] == first["value"]
    assert first["outcomes"][0]["source"] == "llvm@v0.01 line 1"
    assert sorted(json.loads(lock.read_text())["versions"]) == ["llvm", "team"]


def test_a_new_target_gets_the_versions_that_are_pinned(build, server, package):
    build()
    server.upload(package, dense(cost=0.1, tile=8)).raise_for_status()
    (outcome,) = build(target=f"{X86} -mcpu=haswell")["outcomes"]
    assert outcome["source"] == f"{package}@v0.01 line 1"


def test_other_content_under_the_pinned_name_is_refused(build, package, lock):
    build()
    document = json.loads(lock.read_text())
    document["versions"][package]["sha256"] = "0" * 64
    lock.write_text(json.dumps(document))
    assert f"{package}@v0.01 has the hash" in build()["error"]


def test_a_record_retired_since_fails_the_build_with_the_reason(build, server, package):
    server.upload(package, dense(cost=0.1, tile=8)).raise_for_status()
    build()
    route = f"/v1/packages/{package}/versions/v0.02/retirements"
    server.http.post(route, json={"line": 1, "reason": "reads too far"}).raise_for_status()
    error = build()["error"]
    assert error.startswith("LockError") and "reads too far" in error


def test_a_yanked_version_still_builds_with_a_note(build, server, package):
    build()
    route = f"/v1/packages/{package}/versions/v0.01/yank"
    server.http.post(route, json={"reason": "a hot board"}).raise_for_status()
    report = build(strict=True)
    assert report["error"] is None
    assert "is yanked: a hot board" in report["printed"]


def test_with_the_server_down_a_locked_build_is_the_same_or_fails(build, client, proxy):
    first = build()
    proxy.fault = HANG_UP
    assert build()["value"] == first["value"]
    assert build(client=client | {"cache": False})["error"].startswith("LockError")


def edit_configs(lock, change):
    document = json.loads(lock.read_text())
    (target,) = document["targets"].values()
    change(target["configs"])
    lock.write_text(json.dumps(document))


def retune(configs, form=list):
    """As if the build had been locked while the server suggested other tiles."""
    (name,) = (name for name in configs if name.startswith("suggestion"))
    knobs = configs[name]
    assert [knob[0] for knob in knobs[1:3]] == ["tile_x", "tile_k"]
    knobs[1][2], knobs[2][2] = [4, 1, 2], [2, 8]
    configs[name] = form(knobs)


def as_in_the_first_release(lock, record=None):
    """That release wrote no mark, and only the hash of a suggestion."""

    def change(configs):
        del configs["prefer"]
        for name, held in configs.items():
            if isinstance(held, list):
                configs[name] = digest(held)
            elif held and record:
                configs[name] = digest(json.loads(record)["config"]["entity"])

    edit_configs(lock, change)


def test_a_suggestion_is_kept_whether_the_lock_holds_it_or_only_its_hash(build, lock):
    options = {"shape": [2, 16], "suggest": True}
    today = build(**options)
    edit_configs(lock, retune)
    held = build(**options)
    assert "the suggestion that the lock file holds" in held["printed"]
    as_in_the_first_release(lock)
    assert build(**options)["value"] == held["value"] != today["value"]
    assert "tile_k" in lock.read_text()


@pytest.mark.parametrize("held", ["0" * 64, [1]])
def test_a_suggestion_that_cannot_be_repeated_fails_only_the_build_that_needs_it(build, lock, held):
    build(shape=[2, 16], suggest=True)
    edit_configs(lock, lambda configs: retune(configs, lambda _: held))
    as_in_the_first_release(lock)
    assert "is no config" in build(shape=[2, 16], suggest=True)["error"]
    assert build()["error"] is None


@pytest.fixture
def locked_by_tvms_rule(build, server, lock):
    """The options of a build whose old lock holds a foreign record, beside an own one."""
    package, zen3 = new_package(), f"{X86} -mcpu=znver3"
    foreign = dense(cost=0.1, tile=8, target=f"{X86} -mcpu=skylake-avx512")
    server.upload(package, dense(target=zen3) + foreign).raise_for_status()
    options = {"package": package, "target": zen3, "suggest": True}
    assert build(**options)["outcomes"][0]["fit"] == "own"
    as_in_the_first_release(lock, foreign)
    return options


@pytest.mark.parametrize("same_model", [False, True])
def test_an_old_lock_is_rewritten_once_and_keeps_its_record(
    build, lock, locked_by_tvms_rule, same_model
):
    files = [lock.read_bytes()]
    for _ in range(2):
        (outcome,) = build(**locked_by_tvms_rule, same_model=same_model)["outcomes"]
        assert (outcome["status"], outcome["fit"]) == ("hit", "foreign")
        files.append(lock.read_bytes())
    assert files[0] != files[1] == files[2]


def test_a_migrated_lock_does_not_build_a_retired_record(build, server, locked_by_tvms_rule):
    (outcome,) = build(**locked_by_tvms_rule)["outcomes"]
    line = int(outcome["source"].split()[-1])
    server.retire(line, package=locked_by_tvms_rule["package"]).raise_for_status()
    assert "wrong on the board" in build(**locked_by_tvms_rule)["error"]


def test_an_old_lock_is_left_alone_while_the_server_is_down(
    build, lock, proxy, locked_by_tvms_rule
):
    written, proxy.fault = lock.read_bytes(), HANG_UP
    assert "cannot go on without answers" in build(**locked_by_tvms_rule)["error"]
    assert lock.read_bytes() == written


def test_a_rule_that_was_edited_is_named(build, lock, locked_by_tvms_rule):
    build(**locked_by_tvms_rule)
    lock.write_text(lock.read_text().replace('"tvm"', "7"))
    assert "is no rule" in build(**locked_by_tvms_rule)["error"]


def test_a_lock_for_other_packages_is_refused(build):
    build()
    assert "this build asks for starter-cpu" in build(package="starter-cpu")["error"]


def test_a_failed_build_writes_no_lock(build, lock):
    assert build(strict=True, shape=[2, 16])["error"].startswith("MissingSchedule")
    assert not lock.exists()


@pytest.mark.parametrize("text", ["", "<<<<<<< HEAD\n", "[]", "null", '{"format": 2}'])
def test_a_damaged_lock_is_named_and_left_alone(build, lock, text):
    lock.write_text(text)
    assert build()["error"].startswith(f"LockError: {lock}: it is not")
    assert lock.read_text() == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_lock_saved_on_windows_is_read(build, lock, encoding):
    first = build()
    lock.write_text(lock.read_text(), encoding=encoding, newline="\r\n")
    assert build()["value"] == first["value"]
