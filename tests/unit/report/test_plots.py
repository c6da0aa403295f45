"""What the plots draw is read back from their artists, and compared with the fit or a closed form."""

import io
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from IPython.core.formatters import DisplayFormatter
from matplotlib.figure import Figure
from matplotlib.text import Text
from scipy import stats

import orthocal as oc
from orthocal.report import drawing, plots
from tests.support import reports as fits


def get_line_data(axes, label):
    [line] = [line for line in axes.lines if line.get_label() == label]
    return np.array(line.get_data(), dtype=float)


def get_band_limits(band, x):
    """The lower and upper edge of a shaded band at each x."""
    vertices = band.get_paths()[0].vertices
    return np.array(
        [[reduce(vertices[vertices[:, 0] == position, 1]) for position in x] for reduce in (min, max)]
    )


def get_titles(figure):
    return [axes.get_title() for axes in figure.axes if axes.get_title()]


def test_the_fit_plot_shows_the_data_and_the_predictions():
    fit = fits.line()
    [axes] = fit.plot("fit", level=0.8).axes
    np.testing.assert_array_equal(
        get_line_data(axes, "measured"), [fit.record.x[:, 0], fit.record.outputs[0].measured.values]
    )
    for band, label, what in zip(
        axes.collections, ("model", "model + bias"), ("model", "reality"), strict=True
    ):
        x, mean = get_line_data(axes, label)
        expected = fit.predict(x, what)
        assert (np.abs(mean - expected.mean) <= 0.3 * expected.sd).all()
        assert (np.abs(get_band_limits(band, x) - expected.interval(0.8)) <= 0.5 * expected.sd).all()
    assert np.ptp(x) > 0.985, "the curves span the loss's domain, not just the data"


def test_the_bias_plot_covers_the_true_bias():
    [axes] = fits.line().plot("bias").axes
    x, _ = get_line_data(axes, "bias")
    low, high = get_band_limits(axes.collections[0], x)
    truth = fits.reality(x) - 3.565277 * x
    assert ((low < truth) & (truth < high)).mean() > 0.8
    assert np.median(high - low) < 0.25


def test_a_posterior_and_its_prior_are_densities_on_one_scale():
    fit = fits.no_inputs()
    [axes] = fit.plot("posteriors", "b").axes
    posterior, prior = (patch.get_data() for patch in axes.patches)
    assert posterior.values @ np.diff(posterior.edges) == pytest.approx(1, abs=0.01)
    np.testing.assert_allclose(
        prior.values * np.diff(prior.edges), np.diff(stats.norm(2, 1).cdf(prior.edges))
    )


def test_residuals_are_in_noise_sds():
    fit = fits.line(bias="none", noise_sd=0.5)
    x, residual = get_line_data(fit.plot("residuals").axes[0], "residual")
    expected = (fit.record.outputs[0].measured.values - np.median(fit.draws["t"]) * x) / 0.5
    np.testing.assert_allclose(residual, expected, atol=0.02)


def test_leave_one_out_shows_each_error():
    fit = fits.line()
    [axes], result = fit.plot("loo").axes, fit.loo()
    np.testing.assert_allclose(
        get_line_data(axes, result.corrected_label)[1], result.corrected.mean - result.measured
    )
    np.testing.assert_allclose(get_line_data(axes, "model")[1], result.model.mean - result.measured)


def test_each_output_and_setting_has_its_own_curve():
    fit = fits.awkward_names()
    figure = fit.plot("fit")
    assert [axes.get_ylabel() for axes in figure.axes] == [fits.AWKWARD_OUTPUT] * 2 + ["made"] * 2
    assert [get_line_data(axes, "measured").shape[1] for axes in figure.axes] == [12, 12, 8, 8]
    assert {axes.get_xscale() for axes in figure.axes} == {"log"}
    for axes in figure.axes:
        x, y = get_line_data(axes, "measured")
        assert np.abs(np.interp(x, *get_line_data(axes, "model + bias")) - y).max() < 0.1 * np.ptp(y)
    assert len(fit.plot("fit", "made").axes) == 2


def test_with_several_inputs_the_one_that_explains_the_bias_comes_first():
    figure = fits.three_inputs().plot("bias")
    assert figure.axes[0].get_xlabel() == "x3"
    assert len(figure.axes) == 3


def test_pairs_are_ordered_by_their_correlation():
    fit = fits.three_inputs()
    matrix, *pairs = get_titles(fit.plot("pairs"))
    expected = np.abs(np.corrcoef(fit.record.theta.T)[np.triu_indices(4, 1)])
    assert matrix == "All correlations"
    assert [abs(float(title.split()[1])) for title in pairs] == pytest.approx(
        np.sort(expected)[::-1], abs=0.006
    )
    [axes] = fit.plot("pairs", ["b", "d"]).axes
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("b", "d")
    assert all("c" in (axes.get_xlabel(), axes.get_ylabel()) for axes in fit.plot("pairs", "c").axes)


def test_outputs_without_inputs_share_one_scale():
    fit = fits.no_inputs()
    [axes] = fit.plot("fit").axes
    assert [label.get_text() for label in axes.get_yticklabels()] == [f"v{k}" for k in range(5)]
    expected = [
        (band.mean[0] - output.measured.values[0]) / output.measured.noise.known_sd
        for band, output in zip(fit.predict(what="model").values(), fit.record.outputs, strict=True)
    ]
    np.testing.assert_allclose(get_line_data(axes, "model")[0], expected, atol=0.2)


def test_text_inputs_are_rows_in_the_outputs_units():
    [axes] = fits.text_input().plot("fit").axes
    assert [label.get_text() for label in axes.get_yticklabels()] == [f"part = {part}" for part in "abcd"]
    np.testing.assert_allclose(get_line_data(axes, "model + bias")[0], [1, 2.3, 2.8, 4.4], atol=0.15)


def test_a_driven_trace_keeps_its_history():
    [axes] = fits.driven().plot("fit").axes
    assert np.abs(get_line_data(axes, "model") - get_line_data(axes, "measured")).max() < 0.2


def test_the_emulator_plot_shows_its_left_out_errors():
    fit = fits.emulated()
    quality = fit.record.emulation.quality["y"]
    simulated, error = fit.plot("emulator").axes[0].lines[1].get_data()
    assert set(zip(simulated, error, strict=True)) <= set(
        zip(quality.simulated, quality.predicted - quality.simulated, strict=True)
    )
    np.testing.assert_allclose(
        get_line_data(fit.plot("posteriors", "t").axes[0], "runs")[0], np.linspace(2, 6, 12)
    )


def test_over_data_never_calls_the_model_elsewhere():
    x, calls_seen = np.arange(1.0, 13), set()

    def model(x, t):
        calls_seen.update(x)
        return t * x

    oc.calibrate(
        model, x, 2 * x + fits.noise(0.3, 12), {"t": (0, 4)}, loss=oc.Loss(over="data"), **fits.QUICK
    ).plot()
    assert calls_seen == set(x)


def test_an_unbatched_model_is_called_for_only_100_draws():
    calls = []

    def model(x, t):
        calls.append(t)
        return float(t) * x

    x = np.linspace(0, 1, 12)
    fit = oc.calibrate(model, x, 2 * x + fits.noise(0.1, 12), {"t": (0, 4)}, bias="none", **fits.QUICK)
    calls.clear()
    [axes] = fit.plot("fit").axes
    assert 100 <= len(calls) < 110
    low, high = get_band_limits(axes.collections[0], [1.0])[:, 0]
    assert high - low == pytest.approx(3.92 * fit.draws["t"].std(), rel=0.5)


@given(st.integers(3001, 20_000), st.integers(0, 100), st.sampled_from([1e-9, 1, 1e9]), st.booleans())
def test_a_density_counts_every_row_and_shows_a_lone_outlier(count, seed, scale, is_log):
    rng = np.random.default_rng(seed)
    x, y = scale * rng.lognormal(size=count), scale * rng.normal(size=count)
    y[0] = 50 * scale
    axes = Figure().add_subplot(xscale="log" if is_log else "linear")
    drawing.draw_points(axes, x, y)
    [mesh] = axes.collections
    counts, vertices = mesh.get_array(), mesh.get_coordinates()
    assert counts.sum() == count
    [column] = np.flatnonzero(counts[-1].filled(0))
    assert vertices[0, column, 0] <= x[0] <= vertices[0, column + 1, 0]


@pytest.mark.filterwarnings("ignore:Glyph")
def test_names_are_never_read_as_mathematics():
    figure = fits.awkward_names().plot()
    figure.savefig(io.BytesIO(), dpi=30)
    user_labels = [
        text for text in figure.findobj(Text) if "nonsense" in text.get_text() or "$1" in text.get_text()
    ]
    assert user_labels
    assert not any(text.get_parse_math() or "\x07" in text.get_text() for text in user_labels)


def test_too_many_panels_are_truncated_with_a_footnote(monkeypatch):
    monkeypatch.setattr(plots, "_MAX_PANEL_COUNT", 2)
    figure = fits.three_inputs().plot("bias")
    assert len(figure.axes) == 2
    assert "The first 2 of 3 panels" in figure.get_supxlabel()


def test_a_parameter_that_never_leaves_its_bound_is_plotted():
    fit = fits.awkward_names()
    draws = fit.draws | {"a": np.full_like(fit.draws["a"], 1.98)}
    stuck = oc.Fit(replace(fit.record, draws=draws), fit.model)
    low, high = stuck.plot("posteriors", "a").axes[0].get_xlim()
    assert low < 1.98 < high
    assert get_titles(stuck.plot("pairs")) == ["Correlation +0.00"]


def test_a_plot_can_be_drawn_in_the_users_figure():
    left, right = Figure().subfigures(1, 2)
    assert fits.line().plot("bias", figure=right) is right
    assert (len(left.axes), get_titles(right)) == (0, ["Bias: reality − model"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "trace"}, "Did you mean 'traces'"),
        ({"names": "tt"}, "Did you mean 't'"),
        ({"names": 3}, "names"),
        ({"level": 95}, "between 0 and 1"),
        ({"figure": Figure().add_subplot()}, "figure or subfigure"),
        ({"kind": "emulator"}, "no emulator"),
        ({"kind": "pairs"}, "no pair"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(oc.InputError, match=message):
        fits.line(bias="none", noise_sd=0.5).plot(**arguments)


def test_pyplot_is_used_only_to_show(tmp_path):
    fits.line().save(tmp_path / "fit.nc")
    script = """
import sys, orthocal as oc
fit = oc.load(sys.argv[1])
figure = fit.plot("posteriors")
assert "matplotlib.pyplot" not in sys.modules
import matplotlib.pyplot as plt
plt.switch_backend("agg")
assert plt.get_fignums() == []
figure.show()
figure.show()
assert plt.gcf() is figure and len(plt.get_fignums()) == 1
"""
    process = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "fit.nc"], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


def test_a_notebook_shows_a_picture():
    shown, _ = DisplayFormatter().format(fits.line().plot("fit"))
    assert shown["image/png"].startswith(b"\x89PNG")
