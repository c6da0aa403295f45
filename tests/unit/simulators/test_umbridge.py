import pickle
import socket

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import orthocal as oc
from orthocal.errors import InputError, SimulatorError
from orthocal.execution.runner import Runner
from orthocal.simulators import server_queue
from orthocal.simulators.umbridge import UMBridge
from tests.support.simulators import X, run_once, serve_umbridge, slopes


@pytest.fixture(scope="module")
def gain_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("umbridge") / "gain"
    path.write_text("1")
    return path


@pytest.fixture(scope="module")
def url(gain_file):
    with serve_umbridge(gain_file, worker_count=8) as url:
        yield url


@pytest.fixture(scope="module")
def serial_url(gain_file):
    with serve_umbridge(gain_file, worker_count=1) as url:
        yield url


@pytest.mark.parametrize(
    ("name", "options"),
    [("point", {"per_input": True}), ("curve", {}), ("fixed", {"config": {"x": X["x"].tolist()}})],
)
def test_models_that_take_one_row_every_row_or_none(url, name, options):
    assert_array_equal(run_once(UMBridge(url, name, **options), np.pi).outputs["y"], np.pi * X["x"])


def test_nan_errors_and_hangs_fail_one_run_each(url):
    with Runner(UMBridge(url, "curve", timeout=0.5)) as runner:
        partial, raised, hung, good = runner.run(X, slopes(-1, -3, -2, 2))
    assert_array_equal(partial.outputs["y"], [-0.5, np.nan, np.nan, -1 / 3])
    assert "HTTP 500" in raised.failure
    assert hung.failure == "timed out after 0.5 s"
    assert good.failure is None


def test_a_timeout_on_a_serial_server_costs_one_run(serial_url):
    with Runner(UMBridge(serial_url, "curve", timeout=0.5, config={"hang_seconds": 1.3})) as runner:
        runs = runner.run(X, slopes(-2, 1, 2, 3))
    assert [run.failure for run in runs] == ["timed out after 0.5 s", None, None, None]


def test_a_timeout_costs_one_run_when_each_run_gets_a_pickled_copy(serial_url):
    pickled = pickle.dumps(UMBridge(serial_url, "curve", timeout=0.5, config={"hang_seconds": 1.3}))
    failures = [run_once(pickle.loads(pickled), slope).failure for slope in (-2, 1)]
    assert failures == ["timed out after 0.5 s", None]


def test_a_parallel_server_can_time_out_again_while_the_first_run_hangs(url):
    with Runner(UMBridge(url, "curve", timeout=0.5)) as runner:
        runs = [*runner.run(X, slopes(-2, 1)), *runner.run({"x": 2 * X["x"]}, slopes(-2))]
    assert [bool(run.failure) for run in runs] == [True, False, True]


def test_a_blocked_server_stops_the_calibration_and_fails_no_queued_run(gain_file, monkeypatch):
    monkeypatch.setattr(server_queue, "MIN_BLOCKED_SECONDS", 0)
    with (
        serve_umbridge(gain_file, worker_count=1) as url,
        Runner(UMBridge(url, "curve", timeout=0.1)) as runner,
    ):
        with pytest.raises(SimulatorError, match="Restart the server"):
            runner.run(X, slopes(-2, 1, 2))
        assert [run.theta for run in runner.list_finished_runs(X)] == slopes(-2)


def test_a_server_that_goes_down_stops_the_calibration_and_fails_no_run(gain_file):
    with serve_umbridge(gain_file, worker_count=1) as url:
        runner = Runner(UMBridge(url, "curve"))
    with runner:
        with pytest.raises(SimulatorError, match="cannot be reached"):
            runner.run(X, slopes(1, 2))
        assert not runner.list_finished_runs(X)


def test_metadata_may_take_longer_than_a_run(url):
    model = UMBridge(url, "curve", timeout=0.5, config={"metadata_seconds": 0.8})
    assert model.fingerprint()


def test_redirects_are_followed_up_to_a_limit(url):
    assert_array_equal(run_once(UMBridge(f"{url}/moved", "curve")).outputs["y"], 2 * X["x"])
    with pytest.raises(SimulatorError, match="redirects more than 10 times"):
        run_once(UMBridge(f"{url}/loop", "curve"))


def test_a_changed_model_behind_the_same_address_is_noticed(url, gain_file, tmp_path):
    for factor, expected_start_count in [(1, 3), (1, 1), (2, 4), (2, 1), (1, 1)]:
        gain_file.write_text(str(factor))
        with Runner(UMBridge(url, "curve"), journal=tmp_path / "journal") as runner:
            assert_array_equal(runner.run(X, slopes(1, 2, 3))[0].outputs["y"], factor * X["x"])
            assert runner.start_count == expected_start_count


def test_a_version_is_trusted(url, tmp_path):
    for version, expected_start_count in [("a", 1), ("a", 0), ("b", 1)]:
        with Runner(UMBridge(url, "curve", version=version), journal=tmp_path / "journal") as runner:
            runner.run(X, slopes(1))
            assert runner.start_count == expected_start_count


@pytest.mark.parametrize(
    ("name", "message"),
    [("curv", "Did you mean 'curve'"), (None, "needs the name"), ("point", "per_input=True")],
)
def test_a_model_that_does_not_fit_is_refused(url, name, message):
    with pytest.raises(InputError, match=message):
        run_once(UMBridge(url, name))


@pytest.mark.parametrize("address", ["localhost:4242", "http://", "http://127.0.0.1:port", 4242])
def test_an_invalid_url_is_refused(address):
    with pytest.raises(InputError, match="url must"):
        UMBridge(address)


@pytest.mark.parametrize(("listening", "message"), [(False, "cannot be reached"), (True, "timed out")])
def test_a_server_that_is_down_or_silent(listening, message):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        if listening:
            listener.listen()
        with pytest.raises(SimulatorError, match=message):
            run_once(UMBridge(f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=0.3))


def test_a_calibration_through_the_server_equals_the_direct_one(url):
    x, y = X["x"], 2 * X["x"] + [0.05, -0.1, 0.1, 0]
    arguments = {"x": x, "y": y, "params": {"slope": (1, 3)}, "noise_sd": 0.1, "seed": 1}
    served = oc.calibrate(UMBridge(url, "curve"), **arguments, budget=oc.Budget(12, journal=False)).draws[
        "slope"
    ]
    direct = oc.calibrate("slope*x", **arguments, loss=oc.Loss(over="data")).draws["slope"]
    assert abs(served.mean() - direct.mean()) < 0.15 * direct.std()
