"""How `rounds` expands into stages, alone and with overrides, variants and sweeps."""

import pytest

from pipelines.config.loader import PACKAGED_RECIPES, load_recipe, validate_recipe
from pipelines.config.rounds import expand_rounds
from pipelines.config.variants import apply_variants
from pipelines.sweep.grid import expand_grid
from pipelines.sweep.table import select_evaluations
from prospect.errors import InputError

DEMO = load_recipe("demo")


def expand_demo(*overrides):
    return expand_rounds(apply_variants(DEMO, overrides))


def dump_recipe(recipe):
    return recipe.model_dump(mode="json", exclude_unset=True)


@pytest.mark.parametrize("name", PACKAGED_RECIPES)
def test_expand_rounds_without_rounds_changes_nothing(name):
    recipe = load_recipe(name)
    assert dump_recipe(expand_rounds(recipe)) == dump_recipe(recipe)


def test_expand_rounds_chains_checkpoints_and_aggregates_trajectories():
    stages = expand_demo("stages.dagger.rounds=3", "stages.train2.steps=7").stages
    assert list(stages)[5:15] == [
        *("dagger", "cache2", "train2"),
        *("dagger-round2", "cache2-round2", "train2-round2"),
        *("dagger-round3", "cache2-round3", "train2-round3"),
        "stage1",
    ]
    assert stages["dagger-round2"].checkpoint == stages["train2-round2"].checkpoint == "train2"
    assert stages["dagger-round3"].checkpoint == stages["train2-round3"].checkpoint == "train2-round2"
    assert stages["cache2-round3"].trajectories == ["dagger-round3"]
    assert stages["train2-round3"].trajectories == [
        "demonstrations",
        "dagger",
        "dagger-round2",
        "dagger-round3",
    ]
    assert (stages["dagger-round3"].budget, stages["train2-round3"].steps) == (5000, 7)
    assert (stages["stage1"].checkpoint, stages["stage2"].checkpoint) == ("train1", "train2-round3")


def test_expand_rounds_higher_count_keeps_earlier_rounds():
    one, two, three = (expand_demo(f"stages.dagger.rounds={count}").stages for count in (1, 2, 3))
    for name in "dagger", "cache2", "train2":
        assert DEMO.stages[name] == one[name] == two[name] == three[name]
        assert two[f"{name}-round2"] == three[f"{name}-round2"]


@pytest.mark.parametrize(("round_count", "last_name"), [(1, "train2"), (3, "train2-round3")])
def test_expand_rounds_redirects_checkpoints_of_later_stages(round_count, last_name):
    stages = expand_demo(
        f"stages.dagger.rounds={round_count}",
        "stages.all={kind: evals, episodes: unseen}",
        "stages.all.checkpoints=[train2-round1/best, train2/best, ./train2]",
    ).stages
    assert stages["all"].checkpoints == ["train2/best", f"{last_name}/best", "./train2"]


def test_expand_rounds_later_training_gets_all_rounds():
    stage = expand_demo(
        "stages.dagger.rounds=2", "stages.train3={kind: train, checkpoint: train2, trajectories: dagger}"
    ).stages["train3"]
    assert (stage.checkpoint, stage.trajectories) == ("train2-round2", ["dagger", "dagger-round2"])


def test_expand_rounds_expert_share_list_applies_by_round_and_repeats_last_value():
    stages = expand_demo("stages.dagger={rounds: 4, expert_share: [0, 0.25, 1]}").stages
    assert [stage.expert_share for stage in stages.values() if stage.kind == "dagger"] == [0, 0.25, 1, 1]
    assert stages["dagger"].get_fingerprint_fields() == DEMO.stages["dagger"].get_fingerprint_fields()


def test_expand_rounds_paper_repeats_neither_imports_nor_published_figures():
    paper = load_recipe("paper", ["stages.dagger.rounds=2"])
    added = {name: stage for name, stage in expand_rounds(paper).stages.items() if name not in paper.stages}
    assert list(added) == ["dagger-round2", "cache2-round2", "train2-round2"]
    assert (added["cache2-round2"].trajectories, added["cache2-round2"].questions) == (["dagger-round2"], [])
    assert added["train2-round2"].questions == paper.stages["train2"].questions
    assert {stage.published for stage in added.values()} == {None}


def test_expand_rounds_two_dagger_stages_share_rounds():
    fields = dump_recipe(DEMO)
    dagger = fields["stages"]["dagger"] | {"rounds": 2}
    fields["stages"] = {
        "first": dagger,
        "second": dagger,
        "cache": {"kind": "cache", "trajectories": ["first", "second"]},
        "train": {"kind": "train", "trajectories": ["first", "second"]},
    }
    stages = expand_rounds(validate_recipe(fields, "under test")).stages
    assert list(stages)[4:] == ["first-round2", "second-round2", "cache-round2", "train-round2"]
    assert stages["train-round2"].trajectories == ["first", "first-round2", "second", "second-round2"]
    fields["stages"]["second"] = dagger | {"rounds": 3}
    with pytest.raises(InputError, match="repeat the same stage, 'train'"):
        expand_rounds(validate_recipe(fields, "under test"))


def test_expand_rounds_stored_recipe_loads_as_same_stages():
    stored_fields = dump_recipe(expand_demo("stages.dagger={rounds: 2, expert_share: [0.5, 0]}"))
    assert dump_recipe(expand_rounds(validate_recipe(stored_fields, "stored"))) == stored_fields


def test_expand_grid_over_rounds_compares_last_rounds():
    grid = expand_grid(DEMO, ["relabels", "stages.dagger.rounds=1,3"], 1)
    recipes = [expand_rounds(recipe) for (recipe,) in grid.values()]
    checkpoints = [recipe.stages[select_evaluations(recipe)["unseen"]].checkpoint for recipe in recipes]
    assert checkpoints == ["train2", "train2-round3"]


def test_expand_rounds_after_variants_follows_their_stages():
    settings = "stages.dagger={rounds: 2, expert_share: [0, 0.5]}"
    assert expand_demo(settings, "stage1") == expand_demo("stage1")
    dagger = expand_demo(settings, "more-demonstrations").stages["dagger-round2"]
    assert (dagger.episodes, dagger.expert_share) == (["houses_dagger"], 1)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stages.dagger.rounds=0", "stages.dagger.rounds: Input should be greater than or equal to 1"),
        ("stages.train2.trajectories=demonstrations", "rounds=2 needs a later `train` stage"),
        ("stages.dagger.expert_share=[0, 0.5, 1]", "expert_share has 3 values, but `rounds` is 2"),
        ("stages.dagger.expert_share=[0, 2]", "must be a number from 0 to 1"),
        ("stages.dagger.expert_share=[true]", "must be a number from 0 to 1"),
        ("stages.dagger.expert_share=[]", "must be a number from 0 to 1"),
        ("stages.train2-round2={kind: export}", "adds a stage 'train2-round2'"),
    ],
)
def test_expand_rounds_invalid_setting_is_rejected(override, message):
    with pytest.raises(InputError, match=message):
        expand_demo("stages.dagger.rounds=2", override)
