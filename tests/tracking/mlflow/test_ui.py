"""What a user sees first in MLflow's UI, in Chromium. ONWARD_SCREENSHOTS names a folder to keep the pictures in."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import support
from support.commands import Project

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser"), pytest.mark.timeout(600)]

HOOK = """
import torch
from onward import Hook
class Pictures(Hook):
    def after_eval(self, trainer, metrics):
        trainer.log({"pictures/noise": torch.rand(3, 32, 32)})
"""
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-gpu"]


@pytest.fixture(scope="module")
def address(tmp_path_factory, empty_store):
    """What `onward ui` prints, after a paused, a lost and a failed run, and then a sweep."""
    home = tmp_path_factory.mktemp("project")
    shutil.copytree(support.PROJECT, home, dirs_exist_ok=True)
    shutil.copy(empty_store, home)
    (home / "pictures.py").write_text(HOOK)
    project = Project(home, tmp_path_factory.mktemp("output"))
    for action in ("TERM", "KILL", "raise"):
        project.onward("train", "experiment=tiny", f"hooks.trouble.at.step6={action}", "lr=1e-4", code=None)
    sweep = ("-m", "lr=1e-2,3e-3", "duration=60", "hooks.pictures._target_=pictures.Pictures")
    project.onward("train", "experiment=tiny", *sweep)
    command = [sys.executable, "-m", "onward", "ui", "--port", "0"]
    with subprocess.Popen(command, cwd=home, stdout=subprocess.PIPE, text=True) as ui:
        yield next(found[0] for line in ui.stdout if (found := re.search(r"http://\S+", line)))
        ui.terminate()


@pytest.fixture
def page(address, request):
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if "ONWARD_REQUIRE_BROWSER" in os.environ else pytest.skip)("needs Debian's chromium")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        opened = browser.new_page(viewport={"width": 1280, "height": 800})
        opened.set_default_timeout(90_000)
        opened.route(re.compile(r"^(?!http://127\.0\.0\.1)"), lambda route: route.abort())
        opened.goto(address)
        opened.sees = lambda text: expect(opened.get_by_text(text).first).to_be_in_viewport()
        opened.expect = expect
        yield opened
        if folder := os.environ.get("ONWARD_SCREENSHOTS"):
            opened.screenshot(path=Path(folder, f"{request.node.name}.png"))
        browser.close()


def open_run(page, name):
    page.get_by_role("link", name=re.compile(name)).first.click()
    page.sees("About this run")


def test_the_first_page_shows_each_curve_named_by_its_swept_value(page):
    chart = page.locator(".js-plotly-plot").first
    page.expect(chart).to_be_in_viewport()
    lines = chart.locator('.js-line[d*="L"]')  # the runs that ended early have one point, and so no line
    page.expect(lines).to_have_count(4)  # MLflow draws each curve twice
    assert len({line.get_attribute("d") for line in lines.all()}) == 2
    for name in ("lr=0.01 ", "lr=0.003 ", "[paused] run_0", "[lost] run_1", "[failed] run_2"):
        page.sees(name)


def test_the_first_page_has_the_pictures_at_their_newest_step(page):
    page.sees("Losses")
    page.get_by_placeholder("Search metric charts").fill("noise")
    page.expect(page.get_by_role("slider").first).to_have_attribute("aria-valuenow", "60")
    page.expect(page.locator('img[src*="noise"], img[src^="blob:"]').first).to_be_in_viewport()


def test_the_sweeps_own_run_has_the_ranking(page):
    open_run(page, "^sweep_0$")
    page.locator('[data-component-id="mlflow.assistant.chat_panel.close"]').click()
    page.sees("Winner: run_0")
    page.expect(page.get_by_role("row").filter(has_text="finished").first).to_contain_text("0.01")


def test_a_failure_is_on_the_overview_and_no_bookkeeping_is(page):
    open_run(page, "failed")
    page.expect(page.get_by_text("ZeroDivisionError: trouble").last).to_be_in_viewport()  # as a tag
    page.locator('[data-component-id="mlflow.assistant.chat_panel.close"]').click()
    page.sees("Failed at step 6: ZeroDivisionError: trouble")
    page.expect(page.get_by_text("cursor")).to_have_count(0)


def test_a_runs_charts_begin_with_its_losses_and_its_images_have_a_slider(page):
    open_run(page, "lr=0.01")
    page.get_by_role("tab", name="Model metrics").click()
    sections = page.get_by_test_id("experiment-view-compare-runs-section-header")
    page.expect(sections.first).to_contain_text("best")
    page.expect(sections.nth(1)).to_contain_text("loss")
    page.get_by_placeholder("Search metric charts").fill("noise")
    slider = page.get_by_role("slider").first
    page.expect(slider).to_have_attribute("aria-valuemax", "60")
    slider.press("ArrowRight")
    page.wait_for_function("[...document.images].some(image => image.naturalWidth == 32)")


def test_the_register_button_registers_the_best_checkpoint(page, address, reader):
    store = reader(address.partition("/#")[0])
    support.wait_for(lambda: len(store.runs("tags.`onward.model` LIKE 'models:%'")) == 2)
    page.reload()
    open_run(page, "lr=0.01")
    link = page.get_by_role("link", name=re.compile(r"sweep_0-run_0-step_\d+")).first.get_attribute("href")
    page.goto(f"{store.uri}/{link}")  # a click would open another tab
    page.get_by_role("button", name="Register model").click()
    page.get_by_role("dialog").get_by_role("combobox").click()
    page.get_by_text("Create New Model").last.click()
    page.get_by_placeholder("Input a model name").fill("net")
    page.get_by_role("dialog").get_by_role("button", name="Register", exact=True).click()
    (version,) = support.wait_for(lambda: store.client.search_model_versions("name = 'net'"))
    assert store.client.get_run(version.run_id).data.params["lr"] == "0.01"
