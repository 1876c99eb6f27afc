import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.servers import clean_environment, wait_until
from tests.support.validating import (
    TRANSPOSED_KNOBS,
    cpu_line,
    is_gone,
    log_line,
    planted_engine,
    records,
    runs,
    transposed_key,
    vta_line,
)
from tophub_server.core.errors import BadInput
from tophub_server.execution.children import Stopped
from tophub_server.service.eligibility import refutes
from tophub_server.validation.case import ValidationOptions
from tophub_server.validation.runner import Runner, RunnerSettings

planted = pytest.fixture(planted_engine)


def validate(*lines, jobs=1, **settings):
    with Runner(RunnerSettings(jobs=jobs, **settings)) as runner:
        return runner.validate(records(*lines))


def outcomes(verdicts):
    return [(verdict.verdict, verdict.evidence) for verdict in verdicts]


CORRECT = ("correct", "host")


def test_one_warm_child_takes_record_after_record(planted):
    verdicts = validate(*(cpu_line(size=size) for size in (8, 4, 6)))
    assert [verdict.line for verdict in verdicts] == [1, 2, 3]
    assert outcomes(verdicts) == [CORRECT] * 3
    assert len({pid for pid, _ in runs(planted)}) == 1


def test_records_run_side_by_side(planted):
    with Runner(RunnerSettings(jobs=2)) as runner, ThreadPoolExecutor() as threads:
        both = threads.submit(runner.validate, records(cpu_line("gated", 4), cpu_line("gated", 6)))
        wait_until(lambda: len({pid for pid, _ in runs(planted)}) == 2, "two children")
        (planted / "gate").touch()
        assert outcomes(both.result()) == [CORRECT] * 2


def test_a_kernel_that_crashes_costs_one_verdict(planted):
    verdicts = validate(cpu_line(size=2), cpu_line("segfault", 4), cpu_line(size=6))
    assert outcomes(verdicts) == [CORRECT, ("crashed", "host"), CORRECT]
    assert (verdicts[1].code, verdicts[1].fields) == ("process_ended", {"cause": "SIGSEGV"})
    assert "SIGSEGV, while the kernel ran" in verdicts[1].reason


@pytest.mark.slow
def test_an_endless_loop_costs_one_verdict_and_its_process_is_ended(planted):
    verdicts = validate(cpu_line("endless", 4), cpu_line(size=6), timeout=6)
    assert outcomes(verdicts) == [("timeout", None), CORRECT]
    assert (verdicts[0].code, verdicts[0].fields) == ("time_limit", {"seconds": 6})
    assert "6 s, while the kernel ran" in verdicts[0].reason
    assert is_gone(runs(planted)[0][0])


@pytest.mark.parametrize(
    ("fault", "outcome", "words"),
    [
        ("hoard", "crashed", "memory limit of 300 MiB"),
        ("killed", "crashed", "SIGKILL"),
        ("compiler_segfault", "crashed", "with no kernel running"),
        ("exception", "unsupported", "ZeroDivisionError"),
    ],
)
def test_a_limit_or_a_fault_of_ours_refutes_nothing(planted, fault, outcome, words):
    [verdict] = validate(cpu_line(fault), memory_mib=300)
    assert verdict.verdict == outcome
    assert words in verdict.reason
    [whose_verdicts_refute] = records(vta_line())
    assert not refutes(verdict, whose_verdicts_refute.template)


def test_a_vast_mapping_like_cudas_is_within_the_memory_limit(planted):
    assert outcomes(validate(cpu_line("map"), memory_mib=300)) == [CORRECT]


def test_a_record_is_not_blamed_for_damage_that_an_earlier_one_did(planted):
    assert outcomes(validate(cpu_line("damage", 4), cpu_line(size=6))) == [CORRECT] * 2
    first, victim, retried = (pid for pid, _ in runs(planted))
    assert first == victim != retried


def test_a_record_whose_child_is_stopped_from_outside_is_run_again(planted):
    with ThreadPoolExecutor() as threads:
        work = threads.submit(validate, cpu_line("gated"))
        [(pid, _)] = wait_until(lambda: runs(planted), "the kernel")
        os.kill(pid, signal.SIGTERM)
        wait_until(lambda: is_gone(pid), "the child to end")
        (planted / "gate").touch()
        assert outcomes(work.result()) == [CORRECT]


def test_what_a_kernel_prints_cannot_pass_for_a_reply(planted):
    [verdict] = validate(cpu_line("noise"))
    assert verdict.reason == "planted"
    assert verdict.metrics["nan"] is None


def test_identical_work_is_done_once_and_each_record_keeps_its_own_remarks(planted):
    respelled = "llvm -mattr=+neon -model=rk3399 -device=arm_cpu -target=aarch64-linux-gnu"
    lines = cpu_line(), cpu_line(cost=0.5, target=respelled), cpu_line(error_no=4), cpu_line("b")
    seen = []
    with Runner(RunnerSettings(jobs=1)) as runner:
        verdicts = runner.validate(records(*lines), progress=lambda _, v: seen.append(v.line))
    assert [fault for _, fault in runs(planted)] == ["none", "b"]
    assert sorted(seen) == [verdict.line for verdict in verdicts] == [1, 2, 3, 4]
    assert ["trial as failed" in verdict.reason for verdict in verdicts] == [0, 0, 1, 0]


def test_a_child_gets_the_seed_and_no_secret(planted, monkeypatch):
    for name in ("TOPHUB_TOKEN", "TOPHUB_DATABASE", "PGPASSWORD", "TVM_API_KEY", "ANYTHING_ELSE"):
        monkeypatch.setenv(name, "hush")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    [verdict] = validate(cpu_line(), options=ValidationOptions(seed=7))
    assert verdict.metrics["seed"] == 7
    assert "hush" not in verdict.metrics["environment"].values()
    assert verdict.metrics["environment"]["CUDA_VISIBLE_DEVICES"] == "1"


def test_an_unusable_config_is_illegal(planted):
    [verdict] = validate(log_line("llvm", transposed_key(), TRANSPOSED_KNOBS))
    assert outcomes([verdict]) == [("illegal", "static")]
    assert "no knob planted" in verdict.reason


def test_without_tvm_a_cpu_record_is_unsupported_and_a_vta_record_still_runs(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['tvm'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    verdicts = validate(cpu_line(), vta_line())
    assert outcomes(verdicts) == [("unsupported", None), ("correct", "simulated")]
    assert "tophub-server[validate]" in verdicts[0].reason


def test_closing_the_runner_ends_the_work_in_hand_without_a_verdict(planted):
    with ThreadPoolExecutor() as threads:
        with Runner(RunnerSettings(jobs=1)) as runner:
            work = threads.submit(runner.validate, records(cpu_line("gated"), cpu_line(size=6)))
            [(pid, _)] = wait_until(lambda: runs(planted), "the kernel")
        assert isinstance(work.exception(), Stopped)
    assert is_gone(pid)


def test_children_and_their_files_go_with_a_parent_that_is_killed(planted):
    log, scratch = planted / "endless.log", planted / "scratch"
    log.write_bytes(cpu_line("endless"))
    scratch.mkdir()
    program = (
        "import sys; from tophub_server.formats.log import read_file;"
        "from tophub_server.validation.runner import Runner;"
        "assert 'tvm' not in sys.modules; Runner().validate(read_file(sys.argv[1]).records)"
    )
    parent = subprocess.Popen(
        [sys.executable, "-c", program, log], env=clean_environment(TMPDIR=str(scratch))
    )
    try:
        [(pid, _)] = wait_until(lambda: runs(planted), "the kernel")
    finally:
        parent.kill()
        parent.wait()
    wait_until(lambda: is_gone(pid), "the child to end")
    assert not list(scratch.iterdir())


def test_a_journal_resumes_a_run_that_was_cut_short(planted):
    journal = planted / "journal"
    lines = cpu_line(size=4), cpu_line(size=6), cpu_line("exception", size=8)
    first = validate(*lines, journal=journal)
    journal.write_bytes(journal.read_bytes()[:-20])
    second = validate(*lines, journal=journal)
    assert second[0] == first[0]
    assert len(runs(planted)) == 5, "the cut entry and the passing fault are tried again"
    assert validate(*lines[:2], journal=journal) == second[:2]
    assert len(runs(planted)) == 5


def test_a_journal_does_not_answer_for_other_options_or_another_tvm(planted):
    journal, tvm = planted / "journal", planted / "tvm" / "__init__.py"
    tvm.parent.mkdir()
    tvm.write_text("__version__ = '0.27'")
    validate(cpu_line(), journal=journal)
    validate(cpu_line(), journal=journal, options=ValidationOptions(seed=1))
    assert len(runs(planted)) == 2
    tvm.write_text("__version__ = '0.27.1'")
    validate(cpu_line(), journal=journal)
    assert len(runs(planted)) == 3
    [legacy] = validate(
        cpu_line(), journal=journal, options=ValidationOptions(python=sys.executable)
    )
    assert (legacy.engine, legacy.verdict) == ("legacy", "unsupported")


def test_a_file_that_is_no_journal_is_left_alone(tmp_path):
    log = tmp_path / "tuning.log"
    log.write_bytes(cpu_line())
    with pytest.raises(BadInput, match="not a validation journal"):
        validate(cpu_line(), journal=log)
    assert log.read_bytes() == cpu_line()
