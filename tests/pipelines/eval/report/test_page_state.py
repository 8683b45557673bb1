"""The page's URL, history, keyboard and layout, in headless Chromium at 1024 x 768."""

import math

import pytest
from playwright.sync_api import expect

from navigation.geometry import translate_point
from pipelines.cli import main
from tests.pipelines.eval.scripted import roll_out_actions, score_rows, store_result

START = (4.0, 0.0, 1.0, math.pi)
SCRIPTS = {"success": "FFFFS", "overshot": "F" * 8 + "S", "stopped early": "S"}
INSTRUCTIONS = "Turn left at the Red sofa.", "Pass the sofa, then stop.", "Go on. " * 200
EPISODE_COUNT = 45

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def page_path(simulator, tmp_path_factory):
    """Episode N ends as entry N % 3 of `SCRIPTS` in `stage2`, and as the next entry in `stage1`."""
    directory = tmp_path_factory.mktemp("state")
    fields = {"start": START, "goals": (translate_point(START[:3], START[3], 1),)}
    for offset, name in enumerate(["stage2", "stage1"]):
        rollouts = [
            roll_out_actions(
                simulator,
                list(SCRIPTS.values())[(index + offset) % 3],
                id=str(index),
                instruction=INSTRUCTIONS[index % 3],
                **fields,
            )
            for index in range(EPISODE_COUNT)
        ]
        store_result(directory / name, score_rows(rollouts, success_distance=0.3), success_distance=0.3)
    results = [str(directory / name) for name in ("stage2", "stage1")]
    assert main(["report", *results, "--videos=0", f"--out={directory}/report.html"]) == 0
    return directory / "report.html"


@pytest.fixture
def page(open_page, page_path):
    return open_page(page_path)


def expect_state(page, result, kind_filter, episode_id, kind):
    """Assert that the controls, the selected row and the viewer agree."""
    expect(page.get_by_label("Result", exact=True)).to_have_value(result)
    expect(page.get_by_label("Ending")).to_have_value(kind_filter)
    expect(page.locator("#viewer h3")).to_contain_text(f"Episode {episode_id}{kind}{result}")
    assert page.locator("#list [aria-current] td").all_text_contents()[:2] == [episode_id, kind]
    if kind_filter:
        assert set(page.locator("#list .kind").all_text_contents()) == {kind_filter}


def choose_overshot_of_stage1(page):
    page.get_by_label("Result", exact=True).select_option("stage1")
    page.get_by_label("Ending").select_option("overshot")
    page.locator("#list tbody tr").nth(2).click()


def test_page_after_reload_keeps_result_filters_order_and_episode(page):
    choose_overshot_of_stage1(page)
    page.get_by_label("Search").fill("sofa & red")
    page.get_by_label("Search").fill("sofa red")
    for _ in range(2):
        page.get_by_role("button", name="Id", exact=True).click()
    page.locator("#list tbody tr").nth(1).click()
    page.reload()
    expect_state(page, "stage1", "overshot", "39", "overshot")
    expect(page.get_by_label("Search")).to_have_value("sofa red")
    expect(page.locator("#list tbody td").first).to_have_text("42")


def test_page_after_leaving_and_back_shows_same_state(page):
    choose_overshot_of_stage1(page)
    page.goto("about:blank")
    page.go_back()
    expect_state(page, "stage1", "overshot", "6", "overshot")


def test_page_back_and_forward_undo_and_redo_each_choice(page):
    choose_overshot_of_stage1(page)
    for expected in (
        ("stage1", "overshot", "0", "overshot"),
        ("stage1", "", "0", "overshot"),
        ("stage2", "", "0", "success"),
    ):
        page.go_back()
        expect_state(page, *expected)
    page.go_forward()
    expect_state(page, "stage1", "", "0", "overshot")


def test_page_with_unknown_values_in_url_shows_defaults(open_page, page_path):
    page = open_page(page_path, "#result=<b>&kind=none&episode=%&sort=-constructor&paths=none")
    expect_state(page, "stage2", "", "0", "success")


def test_page_switching_result_keeps_episode_and_map_scale(open_page, page_path):
    page = open_page(page_path, "#result=stage1&kind=overshot&episode=6")
    view_box = page.locator("#map").get_attribute("viewBox")
    stage1_points = page.locator("#map .remaining").get_attribute("points")
    stage2_points = page.locator('#map [data-result="stage2"] polyline').get_attribute("points")
    assert stage1_points != stage2_points
    page.get_by_role("button", name="stage2: success").press("Enter")
    expect_state(page, "stage2", "", "6", "success")
    expect(page.get_by_role("button", name="stage2: success")).to_be_focused()
    expect(page.locator("#map")).to_have_attribute("viewBox", view_box)
    expect(page.locator("#map .remaining")).to_have_attribute("points", stage2_points)
    expect(page.locator('#map [data-result="stage1"] polyline')).to_have_attribute("points", stage1_points)
    page.get_by_label("Paths on the map").select_option(label="Only this path")
    expect(page.locator("#map .other")).to_have_count(0)

    page.get_by_label("Ending").select_option("success")
    page.get_by_label("Result", exact=True).select_option("stage1")
    expect(page.locator("#viewer h3")).to_contain_text("Episode 6overshot")
    expect(page.locator("#excluded")).to_be_visible()
    expect(page.locator("#map .other")).to_have_count(0)


def test_page_search_matches_words_in_any_order(page):
    for query, expected_count in ("SOFA  red turn", 15), ("sofa", 30), ("stop red", 0), ("44", 1):
        page.get_by_label("Search").fill(query)
        expect(page.locator("#list tbody tr")).to_have_count(expected_count)


def test_page_keyboard_keeps_selected_row_and_viewer_visible(open_page, page_path):
    page = open_page(page_path, "#episode=0")
    episode_list = page.locator("#list")
    for key in "End", "PageUp", "PageUp", "PageUp", "ArrowUp", "Home", "PageDown", "ArrowDown":
        episode_list.press(key)
        header, row, bounds = (
            page.locator(selector).first.bounding_box()
            for selector in ("#list th", "#list [aria-current]", "#list")
        )
        assert header["y"] + header["height"] <= row["y"] <= bounds["y"] + bounds["height"] - row["height"]
    expect_state(page, "stage2", "", "11", "stopped early")  # It has the longest instruction.
    for selector in "#filters", "#list", "#viewer":
        expect(page.locator(selector)).to_be_in_viewport(ratio=0.99)
    assert page.evaluate("document.documentElement.scrollWidth") <= 1024
    episode_list.press("ArrowLeft")
    expect(page.locator("#progress")).to_contain_text("step 0 of 1")
    episode_list.press("Space")
    expect(page.locator("#progress")).to_contain_text("step 1 of 1")


def test_page_tab_reaches_every_control(page):
    controls = page.locator(":is(button, select, input, summary, .scroll):visible")
    page.evaluate("document.addEventListener('focusin', (event) => (event.target.dataset.focused = ''))")
    for _ in range(controls.count() + 2):
        page.keyboard.press("Tab")
    assert (
        controls.evaluate_all("all => all.filter((c) => !('focused' in c.dataset)).map((c) => c.outerHTML)")
        == []
    )


def test_page_states_protocol_directions_and_verdict(page):
    body = page.locator("body")
    expect(body).to_contain_text("The success distance is 0.3 m, and the step limit is 500 actions.")
    expect(body).to_contain_text("stage1 and stage2 are equal in every metric")
    expect(page.locator("dd").first).to_contain_text("Lower is better.")
    expect(page.get_by_role("columnheader", name="NE ↓").first).to_be_visible()
