"""`bbstan demo` end to end, in a browser and without a compiler."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from bbstan import demos
from bbstan.demos.lessons import LESSONS
from bbstan.errors import ArgumentError, StorageError

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
TIMEOUT_MS = 120_000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    cache = tmp_path_factory.mktemp("cache")
    command = [sys.executable, "-m", "bbstan", "demo", "--no-browser", f"--port={port}"]
    process = psutil.Popen(command, stdin=subprocess.DEVNULL, env={**os.environ, "BBSTAN_CACHE": str(cache)})
    try:
        for _ in range(600):
            if addresses := [item.laddr for item in process.net_connections() if item.status == "LISTEN"]:
                break
            time.sleep(0.1)
        assert {address.ip for address in addresses} == {"127.0.0.1"}
        yield f"http://127.0.0.1:{port}"
    finally:
        process.send_signal(signal.SIGTERM)
        process.wait(30)
    assert not list(cache.glob("cmdstan*"))


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-background-networking"])


def open_page(browser, server, path, width=1100):
    page = browser.new_page(viewport={"width": width, "height": 950})
    page.route(lambda url: not url.startswith((server, "data:", "blob:")), lambda route: route.abort())
    page.goto(server + path, wait_until="commit")
    return page


@pytest.fixture(scope="module")
def first_sessions(browser, server):
    """Pages that are opened at once and at mobile width. Later tests share them, since a session takes seconds."""
    paths = ["/free_lunch/", "/constraints/", "/height_and_mass/", "/?file=free_lunch.py"]
    return {path: open_page(browser, server, path, width=390) for path in paths}


def press_slider(page, index, key, statistic):
    """Wait until the first figure and `statistic` have changed."""
    figure = page.locator(".output img").first
    source, value = figure.get_attribute("src", timeout=TIMEOUT_MS), statistic.get_attribute("data-value")
    page.get_by_role("slider").nth(index).press(key)
    expect(figure).not_to_have_attribute("src", source, timeout=TIMEOUT_MS)
    expect(statistic).not_to_have_attribute("data-value", value, timeout=TIMEOUT_MS)


def test_concurrent_first_sessions_render_at_mobile_width(first_sessions):
    """This must be the first test, so that the server has not yet run a notebook."""
    for page in first_sessions.values():
        figure = page.locator(".output img").first
        expect(figure).to_be_visible(timeout=TIMEOUT_MS)
        # The phone layout is an inline image: a virtual file could be deleted before the browser requests it.
        assert figure.evaluate(
            "image => image.currentSrc != image.src && image.currentSrc.startsWith('data:')"
        )
        assert all(box.bounding_box()["x"] < 370 for box in page.get_by_role("radio").all())


def test_index_links_open_each_lesson_in_new_tab(browser, server):
    page = open_page(browser, server, "/")
    links = page.get_by_role("link")
    expect(links).to_have_text([f"{number}. {item.title}" for number, item in enumerate(LESSONS, start=1)])
    assert {link.get_attribute("target") for link in links.all()} == {"_blank"}


def test_own_model_runs_edited_example_then_upload_with_options(browser, server):
    page = open_page(browser, server, "/your_own_model/")
    page.set_default_timeout(TIMEOUT_MS)
    run_button, program = (
        page.get_by_role("button", name="Get the verdict"),
        page.get_by_role("textbox").first,
    )
    program.fill(program.input_value().replace("sigma", "noise"))
    run_button.click()
    verdict = page.locator(".output .prose table")
    expect(verdict).to_contain_text("robust", timeout=TIMEOUT_MS)
    expect(page.locator(".output img")).to_be_visible()

    rows = "".join(f"{row},{row + (-1) ** row}\n" for row in range(20))
    upload = {"name": "<i>mine.csv", "mimeType": "text/csv", "buffer": f"x,y\n{rows}5,NA\n".encode()}
    page.locator("input[type=file]").set_input_files(upload)
    expect(verdict).to_be_hidden(timeout=TIMEOUT_MS)
    run_button.click()
    expect(page.locator("pre").filter(has_text="<i>mine.csv")).to_contain_text(
        "--drop-missing", timeout=TIMEOUT_MS
    )

    page.get_by_role("button", name="Options").click()
    page.get_by_role("checkbox").click()
    expect(page.get_by_text("The verdict will appear here.")).to_be_visible(timeout=TIMEOUT_MS)
    run_button.click()
    expect(page.get_by_text("Data: <i>mine.csv.")).to_be_visible(timeout=TIMEOUT_MS)
    page.close()


def test_constraints_lesson_ranks_finished_fit_above_start_and_biased_fit(first_sessions):
    page = first_sessions["/constraints/"]
    statistics = page.locator("marimo-stat").filter(has_text="misplaced mass")
    initial_value = statistics.first.get_attribute("data-value", timeout=TIMEOUT_MS)
    page.get_by_role("slider").last.press("End")
    expect(statistics.first).not_to_have_attribute("data-value", initial_value, timeout=TIMEOUT_MS)
    values = [initial_value, *(statistic.get_attribute("data-value") for statistic in statistics.all())]
    start, with_jacobian, without_jacobian = (int(value.strip('"%')) for value in values)
    assert with_jacobian < min(start, without_jacobian)
    page.close()


def test_overdispersion_changes_coverage_and_small_sample_widens_calibrated_intervals(browser, server):
    page = open_page(browser, server, "/bootstrap_wins/")
    statistics = page.locator("marimo-stat").filter(has_text="bootstrap,")

    def read_width_ratio():
        raw, calibrated = (
            float(statistic.get_attribute("data-caption").strip('"').split()[-1])
            for statistic in statistics.all()
        )
        return calibrated / raw

    expect(page.locator(".output img").first).to_be_visible(timeout=TIMEOUT_MS)
    assert read_width_ratio() < 1.15
    press_slider(page, 0, "End", page.locator("marimo-stat").filter(has_text="coverage of the posterior"))
    initial_caption = statistics.last.get_attribute("data-caption")
    page.get_by_role("slider").nth(1).press("Home")
    expect(statistics.last).not_to_have_attribute("data-caption", initial_caption, timeout=TIMEOUT_MS)
    assert read_width_ratio() > 1.5
    page.close()


def test_cross_origin_requests_are_rejected(server):
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.urlopen(
            urllib.request.Request(f"{server}/constraints/", headers={"Origin": "http://localhost:1"})
        )


def test_busy_port_raises_before_printing_url(capsys):
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(ArgumentError, match="in use"):
        demos.serve_lessons(busy.getsockname()[1], browser=False)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("path", "label", "expected_before", "expected_after"),
    [
        ("/?file=free_lunch.py", "bootstrap, best of 15", "1.00", "0.00"),
        ("/height_and_mass/", "modes reweighted by mass", "0.23", "0.75"),
    ],
)
def test_slider_updates_figure_and_statistic(first_sessions, path, label, expected_before, expected_after):
    page = first_sessions[path]
    statistic = page.locator("marimo-stat").filter(has_text=label)
    assert expected_before in statistic.get_attribute("data-value", timeout=TIMEOUT_MS)
    press_slider(page, 0, "Home", statistic)
    assert expected_after in statistic.get_attribute("data-value")
    page.get_by_text("(1) ").first.click()
    page.close()


def test_copy_does_not_overwrite_edited_notebooks(tmp_path):
    first, *_ = copies = demos.copy_notebooks(tmp_path / "class")
    assert len(copies) == 5
    first.write_text("edited")
    with pytest.raises(StorageError, match=first.name):
        demos.copy_notebooks(tmp_path / "class")
    assert first.read_text() == "edited"
