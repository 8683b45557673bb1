"""`prospect plan --out` says what a run would keep and recompute, and why."""

import pytest

from pipelines.core.reuse import find_output_problems
from pipelines.orchestration.reuse_plan import plan_reuse
from tests.pipelines.orchestration.text_stages import (
    TextJob,
    build_chain,
    build_context,
    raise_in_stage,
    run_json_command,
    run_stages,
)

KEPT = "keep", ["its settings, inputs and source code are unchanged"]


def get_plan(root, stages, **options):
    context = build_context(root, stages, **options)
    context.problems += find_output_problems(context)
    return [(plan["action"], plan["reasons"]) for plan in plan_reuse(context, False).values()]


def test_plan_names_changed_setting_and_input(tmp_path):
    assert get_plan(tmp_path, build_chain()) == [("compute", ["it has no output yet"])] * 2
    run_stages(tmp_path, build_chain())
    assert get_plan(tmp_path, build_chain()) == [KEPT, KEPT]
    assert get_plan(tmp_path, build_chain(2, 3)) == [
        ("recompute", ["steps changed from 1 to 2"]),
        ("recompute", ["steps changed from 1 to 3", "its input first will change"]),
    ]
    run_stages(tmp_path, build_chain(2), only="first")
    assert get_plan(tmp_path, build_chain(2)) == [KEPT, ("recompute", ["its checkpoint changed"])]


@pytest.mark.parametrize(("stale", "action"), [(None, "reject"), ("keep", "keep"), ("redo", "recompute")])
def test_plan_names_changed_source_file(tmp_path, monkeypatch, stale, action):
    run_stages(tmp_path, {"first": 1})
    monkeypatch.setattr(TextJob, "SOURCES", (*TextJob.SOURCES, "prospect/errors.py"))
    ((actual_action, (reason,)),) = get_plan(tmp_path, {"first": 1}, stale=stale)
    assert actual_action == action
    assert reason.endswith("its source code changed: prospect/errors.py")


def test_plan_resumes_interrupted_stage(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_stages(tmp_path, build_chain(), on_write=raise_in_stage("second", KeyboardInterrupt()))
    assert get_plan(tmp_path, build_chain()) == [KEPT, ("resume", ["an earlier attempt did not finish"])]


@pytest.mark.integration
def test_plan_of_smoke_root_recomputes_only_dependents(root, capsys):
    overrides = "simulator.backend=builtin", "stages.train2.steps=3"
    plans = run_json_command(capsys, "plan", "smoke", *overrides, f"--out={root}")["outputs"]
    changed_stages = [name for name, plan in plans.items() if plan["action"] != "keep"]
    assert changed_stages == ["train2", "stage2", "shuffled", "blind", "report"]
    assert plans["train2"]["reasons"] == ["steps changed from 20 to 3"]
    assert plans["report"]["reasons"][0] == "its input stage2 will change"
