"""`prospect report` and `prospect leaderboard` on this project's results."""

import csv
import json
import math
import subprocess
import sys

import av
import numpy as np
import pytest
from markdown_it import MarkdownIt
from scipy import stats

from infra.storage.tables import write_table
from navigation.episodes import SolvedEpisode, write_episodes
from navigation.geometry import translate_point
from pipelines.cli import main
from pipelines.core.outputs import SCRATCH_DIRECTORY
from pipelines.eval.names import shorten_paths
from pipelines.eval.report.formats import MAX_WRAPPED_ROW_COUNT
from pipelines.eval.report.uncertainty import compute_intervals, compute_p_values
from pipelines.eval.storage import TABLE_FILE
from tests.pipelines.eval.scripted import (
    EMBODIMENT,
    EPISODES,
    HOUSE,
    TEXTS,
    get_cli_error,
    get_cli_json,
    roll_out_actions,
    score_rows,
    store_result,
)

START = (4.0, 0.0, 1.0, math.pi)
"""A pose with over three metres of free floor ahead."""
ROOF = (7.0, 2.8, 5.0)


@pytest.fixture(scope="module")
def roll_out_to_goal(simulator):
    """A function that rolls out `actions` from START, with the goal `metres` ahead."""

    def roll_out(metres, actions, episode_id="1", start=START, **fields):
        goal = translate_point(START[:3], START[3], metres)
        defaults = {"id": episode_id, "start": start, "goals": (goal,)}
        return roll_out_actions(simulator, actions, **defaults | fields)

    return roll_out


@pytest.fixture(scope="module")
def build_results(roll_out_to_goal):
    """A function that returns a scored table with one episode per letter: `y` succeeds and `n` fails."""

    def build_table(letters, **fields):
        return score_rows(
            [
                roll_out_to_goal(3.25, "FFS" if letter == "y" else "S", str(index), **fields)
                for index, letter in enumerate(letters)
            ]
        )

    return build_table


def get_episode_entries(capsys, directory):
    return get_cli_json(capsys, "report", directory, "--table=episodes")["by_episode"]


def test_report_of_edge_case_episodes_has_defined_metrics(roll_out_to_goal, tmp_path, capsys):
    rollouts = [
        roll_out_to_goal(0, "FS", "island", goals=(ROOF,)),
        roll_out_to_goal(0, "S", "on the goal"),
        roll_out_to_goal(3, "S", "at 3 m"),
        roll_out_to_goal(1, "FFF", "out of steps", max_steps=3),
    ]
    assert rollouts[2].distances[-1] == 3
    actual = get_cli_json(capsys, "report", store_result(tmp_path, score_rows(rollouts)), "--table=episodes")
    assert [
        [episode[key] for key in ("kind", "ne", "osr", "sr", "spl")] for episode in actual["by_episode"]
    ] == [
        ["unreachable", None, 0, 0, 0],
        ["success", 0, 1, 1, 1],
        ["stopped early", 3, 0, 0, 0],
        ["never stopped", 0.25, 1, 0, 0],
    ]
    expected = {"episodes": 4, "unreachable": 1, "sr": 0.25, "spl": 0.25, "ne": 3.25 / 3}
    assert {key: actual[key] for key in expected} == expected
    main(["report", str(tmp_path)])
    assert "no route to the goal: 1." in capsys.readouterr().out


def test_report_classifies_each_ending_and_horizon(roll_out_to_goal, tmp_path, capsys):
    rollouts = [
        roll_out_to_goal(3, "FFS", "stopped early"),
        roll_out_to_goal(-0.75, "F" * 6 + "S", "wrong way"),
        roll_out_to_goal(1, "F" * 8 + "L" * 40 + "S", "overshot"),
        roll_out_to_goal(3, "L" * 48 + "FFF", "never stopped", max_steps=51),
        roll_out_to_goal(3, "FFF", "stuck", max_steps=100),
        roll_out_to_goal(1, "FFF" + "L" * 46 + "S", "success"),
    ]
    directory = store_result(tmp_path, score_rows(rollouts, success_distance=0.3))
    assert [episode["kind"] for episode in get_episode_entries(capsys, directory)] == [
        rollout.task.episode.id for rollout in rollouts
    ]
    horizons = get_cli_json(capsys, "report", directory)["by_horizon"].values()
    assert [(group["episodes"], group["sr"]) for group in horizons] == [(3, 0), (2, 0.5), (1, 0)]


def test_score_with_collisions_fail_counts_collision_as_failure(roll_out_to_goal, tmp_path, capsys):
    collided = roll_out_to_goal(-0.75, "L" * 12 + "F" * 6 + "S")
    assert score_rows([collided], success_distance=0.3)["sr"].to_pylist() == [1]
    table = score_rows([collided], success_distance=0.3, collisions_fail=True)
    (actual,) = get_episode_entries(capsys, store_result(tmp_path, table, collisions_fail=True))
    assert [actual[key] for key in ("kind", "collisions", "sr", "spl", "osr")] == ["collided", 3, 0, 0, 1]


def test_intervals_and_p_values_match_scipy():
    rng = np.random.default_rng(1)
    values = rng.exponential(size=(400, 1))
    values[:50, 0] = np.nan
    expected = stats.bootstrap([values[50:, 0]], np.mean, method="percentile", rng=2).confidence_interval
    assert compute_intervals(values)[0] == pytest.approx(expected, abs=0.01)
    for won, lost in (30, 18), (5, 5), (0, 6):
        differences = np.array([[1.0] * won + [-1.0] * lost + [0.0] * 100]).T
        assert compute_p_values(differences)[0] == pytest.approx(
            stats.binomtest(won, won + lost).pvalue, abs=0.01
        )


def test_comparison_in_any_row_order_pairs_by_episode(build_results, tmp_path, capsys):
    first = build_results("yynnnn")
    second = build_results("ynyyyn").take([5, 4, 3, 2, 1, 0])
    (actual,) = get_cli_json(
        capsys, "report", store_result(tmp_path / "a", first), store_result(tmp_path / "b", second)
    )["comparisons"]
    expected = {"result": "b", "against": "a", "comparable": True, "won": 3, "lost": 1}
    assert {key: actual[key] for key in expected} == expected
    assert actual["differences"]["sr"]["mean"] == pytest.approx(2 / 6)
    assert actual["differences"]["sr"]["p"] == pytest.approx(0.625, abs=0.02)


@pytest.mark.parametrize(
    ("letters", "fields", "conditions", "reason", "pair_count"),
    [
        ("yn", {"start": (*START[:3], 3.0)}, {}, "2 episodes share an id but have other starting poses", 0),
        ("yn", {"instruction": "Other."}, {}, "2 episodes share an id but have other instructions", 0),
        ("yny", {}, {}, "they have 3 and 2 episodes, with 2 ids in common", 0),
        ("yn", {}, {"simulator": "habitat-sim 0.2.4"}, "simulator is habitat-sim 0.2.4, not builtin 1", 2),
        (
            "yn",
            {},
            {"embodiment": EMBODIMENT.copy_with_overrides({"camera": {"hfov": 90}}).get_fingerprint_fields()},
            "camera.hfov is 90.0, not 79.0",
            2,
        ),
    ],
)
def test_comparison_with_different_task_is_not_comparable(
    build_results, tmp_path, capsys, letters, fields, conditions, reason, pair_count
):
    directories = (
        store_result(tmp_path / "a", build_results("yn")),
        store_result(tmp_path / "b", build_results(letters, **fields), **conditions),
    )
    (actual,) = get_cli_json(capsys, "report", *directories, "--out", tmp_path / "t.md")["comparisons"]
    assert (actual["comparable"], actual["reasons"], actual["episodes"]) == (False, [reason], pair_count)
    assert f"b is not comparable with a: {reason}" in (tmp_path / "t.md").read_text()


def test_lighting_table_uses_same_checkpoint_by_day_as_baseline(build_results, tmp_path, capsys):
    directories = [store_result(tmp_path / "other", build_results("nnnn"), episodes="same", checkpoint="two")]
    for lighting, letters in ("night", "ynnn"), ("day", "yyyy"), ("dusk", "yyyn"):
        directories.append(
            store_result(tmp_path / lighting, build_results(letters), episodes="same", lighting=lighting)
        )
    actual = get_cli_json(capsys, "report", *directories)["lighting"]
    assert [
        (row["result"], row["completed"], row["episodes"], row["change"] and row["change"]["mean"])
        for row in actual
    ] == [
        ("day", 4, 4, None),
        ("night", 1, 4, -0.75),
        ("dusk", 3, 4, -0.25),
    ]


def test_report_of_unfinished_evaluation_deduplicates_and_marks_incomplete(build_results, tmp_path, capsys):
    table = build_results("yynnn")
    directory = store_result(tmp_path / "eval/0123456789ab", table)
    (directory / TABLE_FILE).unlink()
    assert get_cli_json(capsys, "report", tmp_path)["missing"] == 5
    write_table(directory / SCRATCH_DIRECTORY / "a.parquet", table[:2])
    write_table(directory / SCRATCH_DIRECTORY / "b.parquet", table[1:3])
    files = [tmp_path / f"t.{suffix}" for suffix in ("md", "tex", "csv", "json", "html")]
    actual = get_cli_json(
        capsys, "report", directory.parent, "--videos=0", *(f"--out={file}" for file in files)
    )
    assert [actual[key] for key in ("episodes", "missing", "complete", "sr")] == [3, 2, False, 2 / 3]
    assert all("eval (incomplete: 2 missing)" in file.read_text() for file in files)
    assert "cannot be submitted" in get_cli_error(
        capsys, "leaderboard", "r2r", directory, "--out", tmp_path / "s.json"
    )


def test_report_escapes_instructions_in_every_format(roll_out_to_goal, tmp_path, capsys):
    directory = store_result(
        tmp_path / "@a_b",
        score_rows(
            [roll_out_to_goal(1, "S", str(index), instruction=text) for index, text in enumerate(TEXTS)]
        ),
    )
    files = {suffix: tmp_path / f"t.{suffix}" for suffix in ("md", "tex", "csv", "json")}
    assert (
        main(["report", str(directory), "--table=episodes", *(f"--out={path}" for path in files.values())])
        == 0
    )
    printed = capsys.readouterr().out
    one_line = [" ".join(text.replace("\x1b", " ").split()) for text in TEXTS]
    assert "\x1b" not in printed
    assert all(text in printed for text in one_line)

    assert [
        episode["instruction"] for episode in json.loads(files["json"].read_text())["by_episode"]
    ] == TEXTS

    with files["csv"].open(encoding="utf-8-sig", newline="") as file:
        records = list(csv.DictReader(file))
    assert [record["Instruction"] for record in records[1:]] == [TEXTS[0], f"'{TEXTS[1]}", *TEXTS[2:]]
    assert (records[0]["Result"], records[0]["SR"], records[0]["SR low"]) == ("'@a_b", "100.0", "100.0")

    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(files["md"].read_text())
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    assert set(one_line) < {child.content for child in inline}

    latex = files["tex"].read_text()
    assert (
        r"50\% of \$x\_1\$ \& \#2 \{a\} \textasciitilde{}b \textasciicircum{}c \textbackslash{}input" in latex
    )
    assert all(text in latex for text in [r"\textless{}script\textgreater{}", *TEXTS[3:]])


def test_print_tables_with_long_table_prints_one_line_per_row(roll_out_to_goal, tmp_path, capsys):
    rollouts = [
        roll_out_to_goal(1, "S", f"e{index}", instruction=TEXTS[1])
        for index in range(MAX_WRAPPED_ROW_COUNT + 1)
    ]
    assert (
        main(["report", str(store_result(tmp_path / "long", score_rows(rollouts))), "--table=episodes"]) == 0
    )
    lines = capsys.readouterr().out.partition("Instruction\n")[2].strip().splitlines()
    assert [line.split()[1] for line in lines] == [rollout.task.episode.id for rollout in rollouts]
    assert all(line.endswith("[bold]then[/bold] [2J stop, there") for line in lines)


def test_report_and_replay_open_results_of_first_release(roll_out_to_goal, tmp_path, capsys):
    rollouts = [roll_out_to_goal(1, "FFFS", "1"), roll_out_to_goal(3.25, "S", "2")]
    old_columns = [
        "dataset",
        "episode_id",
        "scene",
        "language",
        "instruction",
        "outcome",
        "ne",
        "sr",
        "spl",
        "osr",
    ]
    write_table(
        tmp_path / TABLE_FILE,
        score_rows(rollouts).select([*old_columns, "ndtw", "sdtw", "actions", "poses", "distances"]),
    )
    made_from = {"max_steps": 500, "kind": "eval", "success_distance": 3.0, "control": None, "episodes": "e"}
    made_from |= {
        "checkpoint": "c",
        "simulator": "builtin 1",
        "embodiment": EMBODIMENT.get_fingerprint_fields(),
        "seed": None,
    }
    manifest = {"format": 1, "product": "results", "fingerprint": "f", "source": "s", "made_from": made_from}
    (tmp_path / "manifest.json").write_text(
        json.dumps(manifest | {"files": {}, "result": {"episodes": 2}, "seconds": 1})
    )
    actual = get_cli_json(capsys, "report", tmp_path)
    assert (actual["sr"], actual["complete"], actual["kinds"]) == (
        0.5,
        True,
        {"success": 1, "stopped early": 1},
    )

    replay = "replay", tmp_path, "1", "--out", tmp_path / "1.mp4"
    assert "--episodes and --scenes" in get_cli_error(capsys, *replay)
    file = tmp_path / "episodes.json.gz"
    scenes = HOUSE.parents[1]
    write_episodes(file, [SolvedEpisode(episode, [], 0) for episode in EPISODES[:2]])
    assert "was not made on those --episodes" in get_cli_error(capsys, *replay, "--episodes", file)
    write_episodes(file, [SolvedEpisode(rollout.task.episode, [], 0) for rollout in rollouts])
    get_cli_json(capsys, *replay, "--episodes", file, "--scenes", scenes)
    with av.open(tmp_path / "1.mp4") as video:
        assert [(frame.width, frame.height) for frame in video.decode()] == [(384, 288)] * 5


def test_leaderboard_without_goals_writes_submission_and_lists_violations(roll_out_to_goal, tmp_path, capsys):
    table = score_rows(
        [
            roll_out_to_goal(0, "FLS", episode_id, goals=(), instruction_id=instruction_id)
            for episode_id, instruction_id in (("1", "10"), ("2", "9"))
        ]
    )
    directory = store_result(tmp_path / "test", table)
    next_position = list(translate_point(START[:3], START[3], 0.25))
    assert get_cli_json(capsys, "report", directory)["kinds"] == {"no goal": 2}

    actual = get_cli_json(capsys, "leaderboard", "r2r", directory, "--out", tmp_path / "r2r.json")
    assert (actual["allowed"], actual["violations"]) == (False, ["the simulator is builtin 1, not Habitat"])
    turned = pytest.approx(math.radians(-165))
    assert json.loads((tmp_path / "r2r.json").read_text())["2"] == [
        {"position": list(START[:3]), "heading": math.pi, "stop": False},
        {"position": next_position, "heading": math.pi, "stop": False},
        {"position": next_position, "heading": turned, "stop": False},
        {"position": next_position, "heading": turned, "stop": True},
    ]
    store_result(directory, table, simulator="habitat-sim 0.2.4")
    assert get_cli_json(capsys, "leaderboard", "r2r", directory, "--out", tmp_path / "r2r.json")["allowed"]

    assert main(["leaderboard", "rxr", str(directory), "--out", str(tmp_path / "rxr.jsonl")]) == 0
    warning = capsys.readouterr().err
    assert all(text in warning for text in ("turn is 15.0, not 30", "sliding is True", "hi-IN, te-IN"))
    assert list(map(json.loads, (tmp_path / "rxr.jsonl").read_text().splitlines())) == [
        {"instruction_id": key, "path": [list(START[:3]), next_position]} for key in (9, 10)
    ]


@pytest.mark.integration
def test_report_imports_no_heavy_modules(build_results, tmp_path):
    heavy = "{'torch', 'ray', 'mlflow', 'scipy', 'pandas'}"
    program = f"import sys, pipelines.cli as c; c.main(sys.argv[1:]); print({heavy} & set(sys.modules))"
    directory = store_result(tmp_path, build_results("yn"))
    assert subprocess.check_output([sys.executable, "-c", program, "report", directory]).endswith(b"set()\n")


def test_shorten_paths_returns_shortest_distinct_names():
    assert shorten_paths(["r/a/eval/0123456789ab-01234567", "r/b/eval"]) == ["a/eval", "b/eval"]
    assert shorten_paths(["eval/0123456789ab", "eval/ba9876543210"]) == ["0123456789ab", "ba9876543210"]
    assert shorten_paths(["a/result.json"] * 2) == ["result 1", "result 2"]
