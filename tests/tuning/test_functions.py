"""Tuning on today's TVM, with real kernels."""

import json
from dataclasses import asdict, replace

import pytest
import tvm
from tvm import te, topi

from tests.support import rules
from tests.support.tuning import GPU
from tophub_server.compiler import targets, traces
from tophub_server.execution.protocol import Refusal
from tophub_server.tuning.functions import evolution
from tophub_server.tuning.functions.asking import kernel_of
from tophub_server.tuning.functions.tuner import FunctionTuner
from tophub_server.tuning.incumbents import incumbent
from tophub_server.tuning.run import tune
from tophub_server.tuning.values import TuningOptions
from tophub_server.validation.runner import Runner

TARGET = targets.resolve(threads=1)


def workload(function):
    return rules.Kernel.of(function, None).module


def product(size=64):
    a, b = te.placeholder((size, size), name="a"), te.placeholder((size, size), name="b")
    return workload(te.create_prim_func([a, b, topi.matmul(a, b)]))


def tuner_of(kernel, kind="llvm"):
    return FunctionTuner(asdict(kernel) | {"kind": kind, "threads": 1, "rpc": None})


def test_a_planted_trace_that_skips_its_work_is_never_run_or_published(
    client, package, monkeypatch
):
    module = product(128)
    kernel, cheat = kernel_of(rules.kernel(module, TARGET, "product")), tvm.s_tir.Schedule(module)
    outermost = cheat.get_loops(cheat.get_sblock("T_matmul"))[0]
    cheat.annotate(outermost, "pragma_debug_skip_region", 1)
    config = evolution.text_of(traces.to_json(cheat.trace))
    trial = {"workload": kernel.workload, "target": kernel.target, "config": config}
    client.add_trials(package, [trial | {"cost": 1e-7, "error": None}])

    verdicts, validate = [], Runner.validate

    def watched(*arguments):
        verdicts.extend(validate(*arguments))
        return verdicts[-1:]

    monkeypatch.setattr(Runner, "validate", watched)
    (tuned,) = tune([kernel], TuningOptions(package, minutes=0, jobs=1), client).kernels
    assert [each.verdict for each in verdicts] == ["correct"]
    assert (tuned.kept, tuned.stored) == (False, True)
    assert b"skip_region" not in client.download(package)
    assert incumbent(kernel, package, client).cost == tuned.after_s
    assert tuned.trials == 1
    assert client.misses()["misses"] == []


def test_a_function_is_refused_under_another_functions_hash():
    asked, other = (kernel_of(rules.kernel(product(size), TARGET, "product")) for size in (64, 32))
    forged = json.dumps([asked.workload[1], json.loads(other.function)[1]])
    with pytest.raises(Refusal, match=f"has the hash {other.workload[1]}"):
        tuner_of(replace(asked, function=forged))


def test_a_function_without_blocks_is_refused_with_the_reason():
    data = te.placeholder((4, 8))
    module = workload(te.create_prim_func([data, topi.cumsum(data, 1)]))
    with pytest.raises(Refusal, match="no blocks"):
        tuner_of(kernel_of(rules.kernel(module, TARGET, "cumsum"))).starts(None)


def test_the_rules_search_ends_and_proposes_no_schedule_twice():
    tuner = tuner_of(kernel_of(rules.kernel(product(8), TARGET, "product")))
    costs = {tuner.starts(None)[0]: 1.0, "[[], []]": 2.0, '{"rule": "gone"}': 0.1, "{": None}
    while proposed := tuner.propose(costs, ['{"rule": "reduction", "vectors": "x"}'], 50):
        assert costs.keys().isdisjoint(proposed)
        costs |= dict.fromkeys(proposed, 1.0)
    assert len(costs) > 6


def test_a_build_takes_its_weights_packed():
    tuner = tuner_of(kernel_of(rules.kernel(product(), TARGET, "product")))
    assert tuner.build(tuner.starts(None)[0]).weights == {1}


def test_a_stored_trace_of_a_rule_is_known_by_its_config():
    module = product()
    tuner = tuner_of(kernel_of(rules.kernel(module, TARGET, "product")))
    stored, pick = tuner.starts(traces.to_json(rules.suggest(module, TARGET).schedule.trace))
    assert stored == pick


def test_without_a_rule_tvms_search_learns_and_goes_on():
    # The rules take only a loop for each axis.
    a = te.placeholder((8, 8), name="a")
    outputs = topi.matmul(a, a), te.compute((8, 8), lambda i, j: -a[i, j], "T_negative")
    fused = tvm.s_tir.Schedule(workload(te.create_prim_func([a, *outputs])))
    fused.fuse(*fused.get_loops(fused.get_sblock("T_negative")))
    assert rules.suggest(fused.mod, TARGET) is None
    tuner = tuner_of(kernel_of(rules.kernel(fused.mod, TARGET, "product")))
    costs = {tuner.starts(None)[0]: 1.0}
    for _ in range(2):
        proposed = tuner.propose(costs, [], 100)
        assert proposed and costs.keys().isdisjoint(proposed)
        costs |= {config: 0.1 + number for number, config in enumerate(proposed)}
    (timer,) = tuner.timers([tuner.build(proposed[0])])
    assert timer() > 0


def test_on_a_gpu_both_the_rules_and_tvms_search_propose():
    tuner = tuner_of(kernel_of(rules.kernel(product(16), GPU, "product")), "cuda")
    costs = {tuner.starts(None)[0]: 1.0}
    for _ in range(2):
        costs |= dict.fromkeys(tuner.propose(costs, [], 1), 1.0)
    assert sorted(config[0] for config in costs) == ["[", "{", "{"]
    assert all("threadIdx" in config for config in costs if config[0] == "[")
