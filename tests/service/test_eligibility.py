from types import SimpleNamespace

import pytest

from tests.support.pages import judge
from tests.support.trials import TARGET, codes, transposed, trial
from tophub_server.core.verdicts import RETRACTED, Judged, Verdict, ruling
from tophub_server.service.eligibility import Eligibility, History, refutes


def verdict(outcome, evidence, engine="current"):
    return Verdict(outcome, evidence, "because", engine=engine)


@pytest.mark.parametrize(
    ("verdicts", "winner"),
    [
        ([("correct", "host", "legacy"), ("wrong_result", "device")], 0),
        ([("wrong_result", "device"), ("correct", "emulated")], 0),
        ([("wrong_result", "host"), ("correct", "host")], 1),
        ([("correct", "host"), ("unsupported", None, "legacy")], 0),
        ([("wrong_result", "host", "legacy"), ("timeout", "device", "legacy")], 0),
    ],
)
def test_legacy_outranks_then_evidence_then_the_newer(verdicts, winner):
    made = [verdict(*each) for each in verdicts]
    assert ruling(made) is made[winner]


def test_our_own_rendering_of_a_cpu_template_refutes_nothing():
    cpu, vta = "conv2d_transpose_nchw.arm_cpu", "conv2d_packed.vta"
    assert not refutes(verdict("wrong_result", "host"), cpu)
    assert refutes(verdict("wrong_result", "host", "legacy"), cpu)
    assert refutes(verdict("wrong_result", "simulated"), vta)
    assert not refutes(verdict("crashed", None, "legacy"), cpu)


def test_nothing_is_correct_that_did_not_run():
    with pytest.raises(ValueError, match="did not run"):
        verdict("correct", "compiled")


def test_a_verdicts_code_retracts_it_and_its_words_do_not():
    def bars(code):
        verdict = Verdict("wrong_result", "emulated", "it reads a[1], which is stale", code=code)

        class Stored(History):
            def faulted(self):
                return {7: [Judged(verdict, "meta_schedule")]}

        return SimpleNamespace(schedule=7, cost=1) in Eligibility(Stored()).unpublishable("p")

    assert not bars(RETRACTED)
    assert bars("undefined_behaviour")


def test_a_record_that_is_slower_than_the_default_config_is_served_with_a_warning(api):
    api.upload("p", trial())
    judge(api, trial(), Verdict("correct", "device", "", {"time_s": 2.6, "default_time_s": 1.7}))
    assert codes(api.lookup("p", TARGET, transposed())) == ["slower_than_default"]
