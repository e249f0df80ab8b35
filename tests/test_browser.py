"""The pages, used in Chromium. What they show is checked against the runs' files."""

import json
import re
import shutil
from pathlib import Path

import pytest
from photos import table
from reported import NAMES
from running import SMOKE, cli, pasted

from cnn_lab.runs.folder import RunFolder

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--no-first-run", *(f"--disable-{name}" for name in quiet)],
        )


@pytest.fixture
def page(browser):
    """It fails the test if the page loads anything, or its script complains."""
    page, problems = browser.new_page(viewport={"width": 1280, "height": 800}), []
    page.on("request", lambda r: r.url.endswith("report.html") or problems.append(r.url))
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda what: problems.append(what))
    yield page
    page.close()
    assert not problems


def cells(page, selector):
    return [row.split("\t") for row in page.locator(f"{selector} tbody tr").all_inner_texts()]


@pytest.mark.parametrize("width", [360, 1280])
@pytest.mark.parametrize(
    "name", ["noise_run", "multi_run", "large_run", "audited_run", "large_sweep"]
)
def test_a_page_fits_the_window(page, request, name, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(request.getfixturevalue(name).report_file.as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    for selector in (".chart svg", "#mistakes img", ".suspect img"):
        if page.locator(selector).count():
            assert page.locator(selector).first.bounding_box()["width"] >= 240
    if name == "large_sweep":
        for cell in page.locator("tbody tr").first.locator("td, th").all():
            box = cell.bounding_box()
            assert not box or box["x"] + box["width"] <= width


def test_the_figures_are_those_of_the_runs_files(page, noise_run):
    page.goto(noise_run.report_file.as_uri())
    scores = json.loads(noise_run.result_file.read_bytes())["val"]
    assert page.inner_text(".score") == f"{scores['accuracy']:.2f}% ± {scores['margin']:.1f}"
    assert f"is {scores['baseline']:.1f}%" in page.inner_text("#answer")
    rows = cells(page, "#classes")
    assert sorted(row[0] for row in rows) == NAMES and float(rows[0][2]) <= float(rows[1][2])
    for name, images, f1, recall, *_ in rows:
        own = scores["classes"][name]
        assert (images, f1, recall) == (
            str(own["images"]),
            f"{own['f1']:.1f}",
            f"{own['recall']:.1f}",
        )
    wrong = [row for row in table(noise_run.predictions_file) if row["label"] != row["predicted"]]
    assert page.inner_text("#mistakes h2").startswith(f"Mistakes: {len(wrong)} of 16")
    assert set(page.locator("#mistakes small").all_inner_texts()) == {row["path"] for row in wrong}
    assert not page.locator(".heat").first.is_visible()
    page.get_by_label("Light up").press("Space")
    assert page.locator(".heat").first.is_visible()


def test_a_chart_gives_its_values_to_the_pointer_and_the_keyboard(page, noise_run):
    page.goto(noise_run.report_file.as_uri())
    chart, logged = page.locator(".chart").nth(1), noise_run.read_metrics()
    readout = chart.locator("output")

    def expected(name, key):
        rows = [row for row in logged if key in row]
        return [f"{name}: {row[key]:.4g} at step {row['step']:.0f}" for row in rows]

    # The pointer goes to where the library drew each marker.
    markers = chart.locator('use[style*="fill: #3b78f0"]').all()
    seen = []
    for marker in markers:
        marker.hover(force=True)
        seen.append(readout.inner_text())
    assert [text.removesuffix(" (best epoch)") for text in seen] == expected(
        "validation", "val/loss"
    )
    assert seen[noise_run.result.best_epoch - 1].endswith("(best epoch)")

    page.mouse.move(0, 0)
    for key in ("ArrowDown", "End", "ArrowLeft"):
        chart.press(key)
    assert readout.inner_text() == expected("training", "train/loss")[-2]


def test_the_audit_is_worked_through_and_its_command_trains_on_the_file(page, audited_run):
    page.goto(audited_run.report_file.as_uri())
    listed = [row["path"] for row in table(audited_run.audit_file)][:3]
    cards = page.locator(".suspect")
    assert cards.locator("small").all_inner_texts()[:3] == listed
    assert all("odd" in path for path in listed)
    cards.first.get_by_role("button", name="Keep").focus()
    # Take the first suggestion, skip the second image, and type a slip for the third.
    for key in ("Tab", "Enter", "Tab", "Tab", "Enter", "Tab", "Tab", "Tab"):
        page.keyboard.press(key)
    page.keyboard.type("gren")
    page.get_by_role("button", name="Save").click()
    typed = cards.nth(2).locator("input")
    assert typed.evaluate("box => box === document.activeElement && !box.validity.valid")
    typed.fill("green")

    page.reload()
    assert page.inner_text("#audit output") == "3 corrections"
    with page.expect_download() as download:
        page.get_by_role("button", name="Save").press("Enter")
    download.value.save_as(download.value.suggested_filename)
    saved = [(row["path"], row["correction"]) for row in table("corrections.csv")]
    assert saved == list(zip(listed, ["'=red", "skip", "green"], strict=True))

    cli(*pasted(page.inner_text("#audit pre"))[1:], "hydra.run.dir=again")
    labels = {row.path: row.labels for row in RunFolder("again").read_split()}
    assert [labels.get(path) for path in listed] == [("=red",), None, ("green",)]


def test_a_sweep_and_its_jobs_link_both_ways_and_the_advice_works(page):
    cli("-m", *SMOKE, "optimizer.lr=0.003,1e-9", "trainer.max_steps=30", "hydra.sweep.dir=sweep")
    page.goto(Path("sweep/report.html").absolute().as_uri())
    scores = [f"{float(row['val_accuracy_mean']):.2f}" for row in table("sweep/leaderboard.csv")]
    assert page.locator("tbody b").all_inner_texts() == scores
    page.get_by_role("link", name="1", exact=True).press("Enter")
    words = pasted(page.inner_text(".advice pre"))
    page.get_by_role("link", name="Back to its sweep").click()
    assert page.inner_text(".kicker") == "cnn-lab comparison"
    Path("elsewhere").mkdir()
    assert "Finished" in cli(*words[1:], cwd="elsewhere").stdout


def test_dark_mode_follows_the_system_and_printing_hides_nothing(page, large_run):
    def brightness():
        colour = page.evaluate(
            "getComputedStyle(document.querySelector('section')).backgroundColor"
        )
        return int(re.findall(r"\d+", colour)[0])

    page.goto(large_run.report_file.as_uri())
    assert brightness() > 200
    page.emulate_media(color_scheme="dark")
    assert brightness() < 60
    page.set_viewport_size({"width": 700, "height": 1000})
    page.emulate_media(media="print")
    assert brightness() > 200
    assert page.evaluate("document.documentElement.scrollWidth") == 700
    hidden = "boxes => boxes.filter(box => box.scrollHeight > box.clientHeight + 1).length"
    assert page.locator(".scroll").evaluate_all(hidden) == 0
    assert (
        page.evaluate("getComputedStyle(document.querySelector('.bar')).printColorAdjust")
        == "exact"
    )
