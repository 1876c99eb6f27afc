"""The gate, and bad uploads."""

import gzip

import pytest

from tests.support.inprocess import serving
from tests.support.trials import TARGET, codes, finding, layers, transposed, trial
from tophub_server.service import checks

NO_KNOB = {"entity": [["tile_co", "sp", [-1, 4]]]}


@pytest.mark.parametrize("options", [{}, {"version": "v0.01"}], ids=["upload", "import"])
def test_a_broken_line_refuses_the_log_whole_unless_forced(api, options):
    log = layers(2) + b"{oops\n" + trial()
    refused = api.upload("p", log, **options)
    assert (refused.status_code, finding(refused.json(), "unreadable_line")["line"]) == (422, 3)
    assert api.get("/v1/packages").json() == {"packages": []}
    forced = api.upload("p", log, force=True, **options).json()
    assert (forced["records"], finding(forced, "unreadable_line")["line"]) == (3, 3)


@pytest.mark.parametrize(
    "spoiled", [{"cost": float("nan")}, {"cost": -1.0}, {"cost": 9.0, "entity": [["a"]]}]
)
def test_a_broken_trial_is_noticed_even_if_it_would_lose(api, spoiled):
    response = api.upload("p", layers(1) + trial() + trial() + trial(**spoiled))
    assert (response.status_code, response.json()["findings"][0]["line"]) == (422, 4)


def test_a_log_cut_short_by_a_killed_tuner_is_published_with_a_warning(api):
    version = api.upload("p", layers(2) + trial()[:100]).json()
    assert (version["records"], finding(version, "unreadable_line")["severity"]) == (2, "warning")


@pytest.mark.parametrize("log", [b"", b"# nothing\n", trial(error_no=2), trial(cost=0.0)])
def test_an_upload_with_nothing_usable_is_refused_even_if_forced(api, log):
    assert api.upload("p", log, force=True).status_code == 422


@pytest.mark.parametrize(
    ("bad", "code"),
    [
        (trial(**NO_KNOB), "incompatible_config"),
        (trial(transposed(8, (2, 2))), "invalid_operator"),
        (trial([*transposed(), "extra", "extra"]), "malformed_signature"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_gate_refuses_a_record_that_no_tvm_could_use_but_an_import_keeps_it(api, bad, code):
    refused = api.upload("p", layers(1) + bad)
    assert (refused.status_code, finding(refused.json(), code)["line"]) == (422, 2)
    assert api.upload("p", layers(1) + bad, force=True).json()["records"] == 2
    assert api.upload("q", bad, version="v0.01").status_code == 201
    assert code in codes(api.get("/v1/packages/q/versions/v0.01").json())


def test_trials_that_lose_or_failed_do_not_count_at_the_gate(api):
    log = trial(cost=0.5, **NO_KNOB) + trial() + trial(transposed(9), error_no=2, **NO_KNOB)
    assert api.upload("p", log).status_code == 201
    assert api.upload("p", trial(cost=0.5, **NO_KNOB) + layers(1)).status_code == 201


def test_the_gate_knows_vtas_rules(api, data):
    line = (data / "tophub/vta_v0.10.log").read_bytes().splitlines(True)[64]
    refused = api.upload(
        "p", line.replace(b'["tile_h", "sp", [1, 8]]', b'["tile_h", "sp", [8, 1]]')
    )
    assert refused.status_code == 422
    assert "uop_hazard" in finding(refused.json(), "incompatible_config")["message"]
    assert api.upload("p", line).status_code == 201


def test_keys_of_an_older_tvm_are_welcome_with_a_warning(api):
    response = api.upload("p", trial(transposed(8, None)))
    assert response.status_code == 201
    assert finding(response.json(), "stale_signature")["severity"] == "warning"


def test_replacing_may_not_lose_a_key_that_todays_tvm_asks_for(api):
    api.upload("p", layers(1) + trial(transposed(8, None)))
    repaired = api.upload("p", layers(1) + trial(), replace=True)
    assert (repaired.status_code, codes(repaired.json())) == (201, ["lost_key"])
    for log in (trial(), layers(1) + trial(transposed(8, None)), layers(1) + trial(target="cuda")):
        refused = api.upload("p", log, replace=True)
        assert (refused.status_code, codes(refused.json())[0]) == (422, "lost_key")
    assert api.upload("p", trial(), replace=True, force=True).json()["records"] == 1


def test_every_real_autotvm_log_uploads(api, data):
    for number, path in enumerate(sorted((data / "wild").glob("autotvm*"))):
        response = api.upload(f"p{number}", path, model="board")
        assert response.status_code == 201, (path.name, response.json())
        assert ("graph_tuner_log" in codes(response.json())) == ("graph_tuner" in path.name)


def test_of_very_many_findings_the_gravest_are_stored(api, monkeypatch):
    monkeypatch.setattr(checks, "_WINDOW", 400)
    log = trial(error_no=1) * 1500 + trial(**NO_KNOB)
    version = api.upload("p", log, version="v0.01").json()
    first, *_, last = version["findings"]
    assert (version["records"], len(version["findings"]), first["line"]) == (1501, 1001, 1501)
    assert last["message"].startswith("501 more")


def test_a_package_holds_one_format(api, data):
    api.upload("p", trial())
    refused = api.upload("p", data / "wild/ansor03_cuda_resnet18.json")
    assert (refused.status_code, codes(refused.json())) == (422, ["other_format"])


@pytest.mark.parametrize(
    "name", ["a b", "-a", ".a", "a..b", "a@v0.01", "é", "a" * 65, "a%0A", "%00"]
)
def test_an_odd_package_name_is_refused(api, name):
    response = api.upload(name, trial())
    assert (response.status_code, "no package name" in response.text) == (422, True)


@pytest.mark.parametrize(
    "options",
    [{"version": "1"}, {"model": "a -b"}, {"message": "\0"}, {"version": "v0.01", "replace": True}],
)
def test_an_odd_option_is_refused(api, options):
    assert api.upload("p", trial(), **options).status_code == 422


def test_a_body_past_the_limit_is_refused_however_it_comes(tmp_path):
    with serving(f"sqlite:///{tmp_path}/db", max_log_bytes=5000) as api:
        large = trial() * 100
        for body in (large, gzip.compress(large), iter([large])):
            assert api.upload("p", body).status_code == 413
        assert api.upload("p", gzip.compress(layers(3))).status_code == 201
        assert api.lookup("p", TARGET, transposed(3))["status"] == "hit"
