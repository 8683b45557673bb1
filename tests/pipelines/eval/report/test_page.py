"""The HTML report, in headless Chromium."""

import numpy as np
import pyarrow as pa
import pytest
from playwright.sync_api import expect

from pipelines.cli import main
from tests.pipelines.eval.scripted import EPISODES, TEXTS, roll_out_actions, score_rows, store_result

READ_PIXELS_SCRIPT = """video => {
  const canvas = new OffscreenCanvas(40, 30).getContext("2d");
  canvas.drawImage(video, 0, 0, 40, 30);
  return [...canvas.getImageData(0, 0, 40, 30).data];
}"""

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def rollouts(simulator):
    goal = {"goals": (EPISODES[0].start[:3],)}
    successes = [
        roll_out_actions(simulator, "LLLLLLFS", id=str(index), instruction=text, **goal)
        for index, text in enumerate(TEXTS)
    ]
    return [*successes, roll_out_actions(simulator, "", max_steps=60, id="5", language="te-IN")]


@pytest.fixture(scope="module")
def page_path(rollouts, tmp_path_factory):
    """Two results, of which the first has 4,000 episodes."""
    directory = tmp_path_factory.mktemp("page")
    small_table = score_rows(rollouts)
    large_table = small_table.take(np.arange(4000) % 6).set_column(
        1, "episode_id", pa.array(map(str, range(4000)))
    )
    results = (
        store_result(directory / "<i>many", large_table),
        store_result(directory / "few", small_table, episode_count=7),
    )
    assert (
        main(["report", *map(str, results), "--videos=0", "--video=0", f"--out={directory}/report.html"]) == 0
    )
    return directory / "report.html"


@pytest.fixture
def page(open_page, page_path):
    return open_page(page_path)


def test_page_escapes_instructions_and_names(page):
    for index, text in enumerate(TEXTS):
        page.locator("#list tbody tr").nth(index).click()
        assert page.locator("#instruction").text_content() == text
    assert page.evaluate("window.attacked") is None
    assert page.locator("td").first.text_content() == "<i>many"
    expect(page.get_by_role("alert")).to_contain_text("few (incomplete: 1 missing)")


def test_page_with_4000_episodes_sorts_filters_and_creates_rows_lazily(page):
    table_rows = page.locator("#list tbody tr")
    count = page.locator("#count")
    assert (table_rows.count(), count.text_content()) == (100, "4,000 of 4,000")
    table_rows.last.scroll_into_view_if_needed()
    expect(table_rows).to_have_count(200)
    for _ in range(2):
        page.get_by_role("button", name="Id", exact=True).click()
    expect(page.locator("#list [aria-current] td").first).to_have_text("0 ▸")
    for key in "Home", "ArrowDown":
        page.locator("#list").press(key)
    expect(page.locator("#viewer h3")).to_contain_text("Episode 3998")

    page.get_by_label("Search").fill("సోఫా")
    expect(count).to_have_text("666 of 4,000")
    page.get_by_label("Language").select_option("te-IN")
    expect(count).to_have_text("0 of 4,000")
    page.get_by_title("stuck: 666").click()
    expect(count).to_have_text("666 of 4,000")
    expect(page.locator("#no-video")).to_contain_text("prospect replay RESULTS 3995")


def test_page_video_map_and_probabilities_follow_slider(page, rollouts, simulator):
    poses = rollouts[0].poses
    for step, action in (6, "forward"), (2, "left"), (8, "stop"):
        page.get_by_label("Step", exact=True).fill(str(step))
        page.wait_for_function(
            "() => { const v = document.querySelector('video'); return v.readyState > 1 && !v.seeking }"
        )
        video_frame = np.reshape(page.locator("video").evaluate(READ_PIXELS_SCRIPT), (30, 40, 4))[..., :3]
        errors = np.abs(simulator.render_frames(poses) - video_frame).mean(axis=(1, 2, 3))
        assert poses[errors.argmin()] == poses[step]
        assert page.locator("#probabilities span.taken").all_text_contents() == [action, "70%"]
        position = page.locator("#map .executed").get_attribute("points").split()[-1].split(",")
        assert list(map(float, position)) == pytest.approx(poses[step][:3:2], abs=0.011)
    expect(page.locator("#map image")).to_be_visible()
    page.get_by_role("button", name="Play").click()
    expect(page.locator("#progress")).to_have_text("step 8 of 8 · 0.25 m to the goal")
