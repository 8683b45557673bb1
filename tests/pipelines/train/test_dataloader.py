"""`TrainingDataLoader` on stored windows and conversations, in process."""

import pytest
import torch
from torch.testing import assert_close

from model.batch import collate_examples
from model.card import Card
from model.preprocess import IDENTITY_COLOUR
from pipelines.config.stages.train import Train
from pipelines.dagger import trajectories
from pipelines.data.frame_datasets import CLIP_KEY_PREFIX, FrameDataset, finalize_table, store_rows
from pipelines.orchestration.estimates import read_stored_size
from pipelines.teacher_cache.latents import LatentStore
from pipelines.train.dataloader import TrainingDataLoader
from pipelines.train.spec import TrainingSpec
from pipelines.vqa import job as questions
from prospect.embodiment import Embodiment
from prospect.images import encode_image
from tests.model.tiny import INSTRUCTIONS, TinyModel, generate_chunks, generate_frames
from tests.pipelines.train.synthetic_spec import build_spec

TURN_COUNTS = 3, 10, 8, 12
WINDOW_COUNT = 6


@pytest.fixture(scope="module")
def tiny():
    return TinyModel()


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("training_data")


@pytest.fixture(scope="module")
def build_loader(tiny, data_directory):
    """A function that opens a loader. A step has six windows and two conversations, one very long."""
    tiny.save_checkpoint(data_directory / "checkpoint")

    def write_dataset(name, module, rows, frame_counts, prefix=""):
        clips = [generate_frames(count, seed) for seed, count in enumerate(frame_counts)]
        images = [[encode_image(frame, "png") for frame in clip] for clip in clips]
        usable_rows = [row | {"usable": True} for row in rows]
        table = store_rows(
            data_directory / name, module.SCHEMA, zip(usable_rows, images, strict=True), prefix
        )
        finalize_table(data_directory / name / module.TABLE_FILE, [table])
        latents = list(tiny.teachers.encode_sequences([torch.from_numpy(clip) for clip in clips]))
        LatentStore(tiny.config, data_directory / "latents").add_latents(table["frames"].to_pylist(), latents)
        return [data_directory / name]

    episodes = [
        {
            "instruction": INSTRUCTIONS[0],
            "turns": count,
            "executed": generate_chunks(count),
            "expert": generate_chunks(count, 1),
        }
        for count in (3, 10, 19)
    ]
    conversations = [
        {"exchanges": [{"frames": 2, "question": "go", "answer": "hall " * count}]} for count in (1, 300)
    ]
    directories = (
        write_dataset("trajectories", trajectories, episodes, [4, 11, 20]),
        write_dataset("questions", questions, conversations, [2, 2], CLIP_KEY_PREFIX),
    )

    def open_loader(**settings):
        stage = Train(kind="train", trajectories=["unused"], windows=8, question_share=0.25, **settings)
        card = Card.from_model(tiny.config, Embodiment())
        return TrainingDataLoader.open(
            TrainingSpec(
                stage,
                card,
                0,
                2,
                *directories,
                data_directory / "latents",
                start=data_directory / "checkpoint",
                output_directory=data_directory,
            )
        )

    return open_loader


def test_batches_weigh_each_task_by_its_sample_fraction(build_loader):
    batches = [batch for rank in range(3) for batch in build_loader(row_tokens=1).load_batches(0, rank, 3)]
    assert sum(batch.label_weights[batch.is_action].sum() for batch in batches) == pytest.approx(0.75)
    assert sum(batch.per_turn.sum() for batch in batches) == pytest.approx(0.75)
    answers = [float(batch.label_weights[~batch.is_action].sum()) for batch in batches]
    assert [weight for weight in answers if weight] == pytest.approx([1 / 8, 1 / 8])


@pytest.mark.parametrize(("world_size", "row_tokens", "rows"), [(1, 1, 1), (3, 300, 2), (9, 4096, 1)])
def test_gradients_do_not_depend_on_ranks_or_packing(tiny, build_loader, world_size, row_tokens, rows):
    def compute_gradients(world_size, **settings):
        loader = build_loader(colour_jitter=0.2, colour_effect_probability=0.5, **settings)
        batches = [batch for rank in range(world_size) for batch in loader.load_batches(0, rank, world_size)]
        loss = sum(tiny.training_model(batch).total for batch in batches)
        return loss, torch.autograd.grad(loss, list(tiny.training_model.parameters()))

    assert_close(compute_gradients(world_size, row_tokens=row_tokens, rows=rows), compute_gradients(1))


def test_augmentation_is_sampled_per_frame_for_navigation_only(build_loader):
    loader = build_loader(colour_jitter=0.2, colour_effect_probability=0.5)
    examples = [loader.read(sample_spec) for step in range(4) for sample_spec in loader.select_samples(step)]
    colours = {True: [], False: []}
    for example in examples:
        colours[example.sample.turns > 0] += map(example.get_colour, range(len(example.frames)))
    assert set(colours[False]) == {IDENTITY_COLOUR}
    assert len(set(colours[True])) == len(colours[True]) > 200
    factors, flags = torch.tensor(colours[True]).split(3, dim=1)
    assert_close(
        (factors.amin(0), factors.amax(0)), (torch.full([3], 0.8), torch.full([3], 1.2)), atol=0.01, rtol=0
    )
    assert_close(flags.mean(0), torch.full([3], 0.5), atol=0.1, rtol=0)
    assert all(batch.colour is None for batch in build_loader().load_batches(0, 0, 1))


@pytest.mark.usefixtures("build_loader")
def test_read_stored_size_includes_longest_conversation(data_directory):
    size = read_stored_size(data_directory / "questions", "questions")
    assert (size.lengths, size.max_text_length) == ([2, 2], len("go" + "hall " * 300))


@pytest.fixture(scope="module")
def navigation_spec(tiny, tmp_path_factory):
    """Trajectories only, with latents from the real cache worker."""
    directory = tmp_path_factory.mktemp("navigation")
    return build_spec(directory, tiny.config, turn_counts=TURN_COUNTS, colour_jitter=0.2)


def test_select_sample_covers_each_window_once_per_epoch_in_new_order(navigation_spec):
    loader = TrainingDataLoader.open(navigation_spec)
    sample_specs = [loader.select_sample(position) for position in range(2 * WINDOW_COUNT)]
    trajectory_chunks = (
        FrameDataset.open(navigation_spec.trajectories, ["expert"]).table["expert"].to_pylist()
    )
    action_count = sum(len(chunk) for chunks in trajectory_chunks for chunk in chunks)
    assert sum(len(sample_spec.sample.targets) for sample_spec in sample_specs[:WINDOW_COUNT]) == action_count
    windows = [(sample_spec.key, sample_spec.turns.start) for sample_spec in sample_specs]
    first_epoch = windows[:WINDOW_COUNT]
    second_epoch = windows[WINDOW_COUNT:]
    assert first_epoch != second_epoch
    assert sorted(first_epoch) == sorted(second_epoch)
    assert len(set(first_epoch)) == WINDOW_COUNT


def test_read_with_augmentation_returns_unaugmented_next_frame_latents(tiny, navigation_spec):
    loader = TrainingDataLoader.open(navigation_spec)
    dataset = FrameDataset.open(navigation_spec.trajectories)
    sample_specs = [loader.select_sample(position) for position in range(WINDOW_COUNT)]
    assert {sample_spec.turns.start for sample_spec in sample_specs} == {0, 8}
    for sample_spec in sample_specs:
        frames = torch.from_numpy(dataset.read_frames(sample_spec.key))
        ((semantic, spatial),) = tiny.teachers.encode_sequences([frames])
        batch = collate_examples([[loader.read(sample_spec)]], 1, 1)
        frame_indices = list(range(sample_spec.turns.stop))
        next_indices = [turn + 1 for turn in sample_spec.turns]
        assert batch.colour is not None
        assert torch.equal(batch.frames, frames[frame_indices])
        assert_close(batch.spatial, spatial[frame_indices], atol=1e-5, rtol=0)
        assert_close(batch.next_semantic, semantic[next_indices], atol=1e-5, rtol=0)
        assert_close(batch.next_spatial, spatial[next_indices], atol=1e-5, rtol=0)
