"""The HTML report and the notebook display, as a real browser shows them."""

import os
import re
import shutil
from dataclasses import replace
from functools import cache

import matplotlib
import numpy as np
import pytest
from IPython.core.formatters import DisplayFormatter
from playwright.sync_api import sync_playwright

import orthocal as oc
from orthocal.report import page as report_page
from orthocal.report import plot_context
from orthocal.report.methods import describe_methods
from orthocal.results.record import FitWarning
from tests.support import reports as fits

DESKTOP, PHONE = 1280, 360


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """Opens a file with no network, and afterwards checks that it asked for nothing and raised no complaint."""
    context = browser.new_context(offline=True)
    context.set_default_timeout(120_000)
    requests, console_errors = [], []
    context.on("request", lambda request: requests.append(request.url))
    context.on("console", lambda message: console_errors.append(message.text))

    def open_file(path):
        page = context.new_page()
        page.goto(path.as_uri())
        requests.remove(path.as_uri())
        return page

    yield open_file
    context.close()
    assert [url for url in requests if not url.startswith("data:")] + console_errors == []


@pytest.fixture(scope="module")
def write_report(tmp_path_factory):
    """Return a function that renders the report of `create_fit()` once and returns its path."""
    return cache(lambda create_fit: create_fit().report(tmp_path_factory.mktemp("report") / "fit.html"))


def create_awkward_fit():
    """Return a fit with markup in its names and in a warning."""
    fit = fits.awkward_names()
    return oc.Fit(replace(fit.record, warnings=(FitWarning("outliers", "See <u>this</u>."),)), fit.model)


def test_it_opens_with_the_answer(visit, write_report):
    fit = fits.line()
    page = visit(write_report(fits.line))
    assert page.locator("h2").all_inner_texts() == [
        "Estimates",
        "What they mean",
        "Where the model is wrong",
        "Can the fit be trusted?",
        "Plots",
        "Diagnostics",
        "Methods",
    ]
    median, interval = page.locator(".estimates td").all_inner_texts()
    found = fit.estimates()["t"]
    shown = [float(text) for text in (median, *interval.split(" to "))]
    assert shown == pytest.approx([found.median, found.low, found.high], abs=0.05 * found.sd)
    text = page.inner_text("main")
    assert "best fit in L² over x from 0 to 1" in text
    assert "too low at x = 0.4" in text or "too high at x = 0.9" in text
    covered = int(re.search(r"(\d+) of 30 measurements fall within", text)[1])
    assert covered == pytest.approx(30 * fit.loo().corrected.coverage, abs=1.1)
    page.set_viewport_size({"width": DESKTOP, "height": 800})
    assert page.locator(".verdict").bounding_box()["y"] < 700


@pytest.mark.parametrize(
    "make",
    [create_awkward_fit, fits.three_inputs, fits.no_inputs, fits.text_input, fits.driven, fits.emulated],
)
def test_it_fits_a_desktop_and_a_phone(make, visit, write_report):
    path = write_report(make)
    page = visit(path)
    assert path.stat().st_size < 2_000_000
    assert page.locator("#emulator svg").count() == (make is fits.emulated)
    for width, columns in ((DESKTOP, 3), (PHONE, 1)):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        boxes = page.evaluate("[...document.querySelectorAll('svg')].map(e => e.getBoundingClientRect())")
        assert len(boxes) >= 8
        assert min(box["width"] for box in boxes) > 300
        assert len({round(box["x"]) for box in boxes}) <= columns
    assert page.evaluate(CLIPPED_TEXT) == []


CLIPPED_TEXT = """[...document.querySelectorAll('svg text')].filter(text => {
    const box = text.getBoundingClientRect(), frame = text.ownerSVGElement.getBoundingClientRect();
    return box.left < frame.left - 3 || box.right > frame.right + 3 || box.top < frame.top - 3;
}).map(text => text.textContent)"""


def test_names_stay_text(visit, write_report):
    page = visit(write_report(create_awkward_fit))
    assert page.locator("script, img, i, u").count() == 0
    words, labels = page.inner_text("main"), page.locator("svg text").all_text_contents()
    for name in (fits.AWKWARD_INPUT, fits.AWKWARD_OUTPUT, fits.AWKWARD_PARAMETER):
        assert name in words
        assert name in labels
    assert {f"case = {fits.AWKWARD_LABELS[0]}", "case = 冷 $1 to $2 "} <= set(labels)
    assert page.inner_text(".verdict.caution li") == "See <u>this</u>. outliers"


def test_a_notebook_shows_the_answer(visit, tmp_path):
    fit = fits.awkward_names()
    shown, _ = DisplayFormatter().format(fit)
    (tmp_path / "cell.html").write_text(f"<meta charset='utf-8'>{shown['text/html']}", encoding="utf-8")
    page = visit(tmp_path / "cell.html")
    assert page.locator("script, img, i").count() == 0
    assert page.locator(".mathjax_ignore .estimates tbody th").all_inner_texts() == list(
        fit.record.parameter_names
    )
    assert shown["text/plain"] == str(fit)


def test_an_unconverged_fit_says_so_before_its_numbers():
    fit = fits.line()
    diagnostics = fit.record.diagnostics | {"t": replace(fit.record.diagnostics["t"], rhat=1.3)}
    record = replace(fit.record, diagnostics=diagnostics)
    html = oc.Fit(record, fit.model)._repr_html_()
    assert html.index("Do not rely on this fit") < html.index("Estimates")
    assert "did not converge" in describe_methods(record)
    assert "No problem was found" in fit._repr_html_()


@pytest.mark.parametrize(
    ("make", "expected_phrases", "absent_phrase"),
    [
        (
            fits.line,
            ["30 measurements", "t uniform from 2 to 6", "Matérn 5/2", "Plumlee", "seed 1"],
            "emulator",
        ),
        (lambda: fits.line(bias="koh"), ["Kennedy", "inferred standard deviation"], "orthogonal"),
        (lambda: fits.line(bias="none", noise_sd=0.5), ["no bias", "standard deviation of 0.5"], "process"),
        (fits.three_inputs, ["over the measured rows", "hyperparameters were fixed"], "length scale"),
        (fits.no_inputs, ["weights of 100 for v0", "b norm(2, 1)"], "kernel"),
        (fits.emulated, ["emulator of 12 runs"], "held"),
    ],
)
def test_the_methods_describe_this_fit(make, expected_phrases, absent_phrase):
    text = describe_methods(make().record)
    assert [words for words in expected_phrases if words not in text] == []
    assert absent_phrase not in text


def test_a_saved_fit_gives_the_same_page_whatever_the_users_style(tmp_path, write_report):
    fit = fits.line()
    fit.save(tmp_path / "fit.nc")
    with matplotlib.rc_context({"font.size": 30, "axes.facecolor": "black"}):
        second_path = oc.load(tmp_path / "fit.nc").report(tmp_path / "new" / "again.html")
        assert matplotlib.rcParams["font.size"] == 30
    assert second_path.read_bytes() == write_report(fits.line).read_bytes()


def test_a_saved_function_is_reported_without_the_function(tmp_path):
    x = np.linspace(0, 1, 12)
    fit = oc.calibrate(
        lambda x, t: float(t) * x, x, fits.reality(x) + fits.noise(0.1, 12), {"t": (2, 6)}, **fits.QUICK
    )
    fit.save(tmp_path / "fit.nc")
    loaded = oc.load(tmp_path / "fit.nc")
    [(positions, model)] = [
        line.get_data() for line in loaded.plot("fit").axes[0].lines if line.get_label() == "model"
    ]
    np.testing.assert_allclose(model, fit.draws["t"].mean() * positions, atol=0.02)
    assert loaded.report(tmp_path / "fit.html").read_text(encoding="utf-8").count("<svg") >= 8


def test_the_report_of_a_long_driven_series_omits_leave_one_out(tmp_path, monkeypatch):
    fit = fits.driven()
    monkeypatch.setattr(plot_context, "_MAX_DRIVEN_MODEL_VALUE_COUNT", 50 * len(fit.record.x))
    text = fit.report(tmp_path / "fit.html").read_text(encoding="utf-8")
    assert "too many rows for a leave-one-out" in text
    assert 'id="loo"' not in text


def test_many_rows_make_no_larger_page(tmp_path):
    path = fits.line(50_000).report(tmp_path / "fit.html")
    assert path.stat().st_size < 500_000
    assert "a sample of" in path.read_text(encoding="utf-8")


def test_it_never_replaces_another_kind_of_file(tmp_path):
    (data := tmp_path / "drops.csv").write_text("kept")
    with pytest.raises(oc.InputError, match=r"ends in \.html"):
        fits.line().report(data)
    with pytest.raises(oc.InputError, match="Cannot write"):
        fits.line().report(data / "fit.html")
    assert data.read_text() == "kept"


def test_an_interruption_leaves_the_earlier_report(tmp_path, monkeypatch):
    def interrupt(panel):
        raise KeyboardInterrupt

    (path := tmp_path / "fit.html").write_text("earlier")
    monkeypatch.setattr(report_page, "_render_svg", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fits.line().report(path)
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["earlier"]
