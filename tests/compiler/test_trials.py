"""Selection by measurement. The CPU runs the kernels for a GPU, and the tests set its clock."""

import itertools
import logging

import jax
import numpy as np
import pytest

from samediff import CompilerOptions, SameDiff
from samediff.compiler.kernels import trials
from samediff.compiler.kernels.cuda import launch
from samediff.compiler.kernels.rows import writer
from samediff.compiler.kernels.rows.kernel import RowKernel
from samediff.compiler.target import Target
from tests.compiler.own_kernels import array, at_any_size
from tests.compiler.support import compilation
from tests.targets import compiling_for


@pytest.fixture
def pretended(monkeypatch, tmp_path):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("SAMEDIFF_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(launch, "failure_of_a_launch", lambda: None)
    monkeypatch.setattr(trials, "FEWEST_BYTES", 0)
    monkeypatch.setattr(RowKernel, "launched", RowKernel.stand_in)
    with at_any_size(), compiling_for(Target("cuda", 9.0)):
        yield


def choice(monkeypatch, microseconds=(), **options):
    """With the kernel and its rival taking those times in turn. With none, nothing may be timed."""
    clock = itertools.cycle(microseconds)
    monkeypatch.setattr(trials, "_microseconds", lambda run: next(clock))
    sd = SameDiff()
    sd.compiler_options = CompilerOptions(**options)
    (found,) = compilation([sd.nn.layer_norm(array(sd, 4, 16))]).job.choices
    return found.refusals[0] if found.refusals else found.implementation


@pytest.mark.parametrize(
    ("microseconds", "verdict"), [((21, 20), RowKernel.title), ((30, 20), "took 30 µs against 20")]
)
def test_a_verdict_is_measured_once(pretended, monkeypatch, microseconds, verdict):
    assert choice(monkeypatch, microseconds).endswith(verdict)
    assert choice(monkeypatch).endswith(verdict)
    assert choice(monkeypatch, disabled_passes=["time_kernels"]) == RowKernel.title


def test_a_busy_machine_leaves_it_to_the_rule_and_to_a_later_race(pretended, monkeypatch):
    assert choice(monkeypatch, (30, 20, 90, 70, 60, 50)) == RowKernel.title
    assert "against 20" in choice(monkeypatch, (30, 20))


def test_a_kernel_that_disagrees_is_not_used(pretended, monkeypatch, caplog):
    def wrong(self, x):
        return [1.5 * self.stand_in(x)[0]]

    monkeypatch.setattr(RowKernel, "launched", wrong)
    assert "differed from XLA's by 50%" in choice(monkeypatch)
    assert "differs from XLA" in caplog.text


def test_a_kernel_that_does_not_compile_is_not_used(pretended, monkeypatch, caplog):
    monkeypatch.setattr(writer, "row_helpers", lambda *_: "no such code;")
    assert "NVRTC did not compile it" in choice(monkeypatch)
    assert "Programs run without" in caplog.text


@pytest.mark.gpu
def test_a_real_race(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("SAMEDIFF_CACHE_DIR", str(tmp_path))
    sd, data = SameDiff(dtype="float16"), np.float16([-1, 1] * 2**22).reshape(-1, 512)
    y = sd.nn.layer_norm(sd.placeholder("x", data.shape))
    with caplog.at_level(logging.INFO, "samediff"):
        np.testing.assert_allclose(y.eval({"x": jax.device_put(data)}), data, 1e-3)
    assert "and its rival" in caplog.text and len([*tmp_path.glob("*.timing")]) == 1


@pytest.mark.gpu
def test_code_that_the_driver_refuses_is_not_used(monkeypatch):
    launch.failure_of_a_launch()
    monkeypatch.setattr(launch, "to_ptx", lambda _: "no such code")
    with at_any_size():
        assert "the driver did not load it" in choice(monkeypatch)
