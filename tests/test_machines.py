"""Other devices, settings and checkouts than those that the rest of the tests run with."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_allclose

from samediff import Engine, SameDiff, SameDiffError, TrainingConfig
from samediff.training import TensorBoard
from tests.inference.support import in_another_process, normal

ROOT = Path(__file__).parent.parent


def check_moving_to(other, folder):
    """A graph follows JAX's default device, and an engine stays where it was made."""
    sd, feeds = SameDiff(), {"x": np.ones((2, 3), "float32")}
    w = sd.var("w", np.ones((3, 3)))
    y = (sd.placeholder("x", ("batch", 3)) @ w).rename("y")
    sd.set_loss_variables(y.sum())
    sd.set_training_config(TrainingConfig(optax.sgd(0.125, momentum=0)))
    first, engines = jax.local_devices()[0], {}
    for step, device in enumerate([first, other, first]):
        with jax.default_device(device):
            assert (y.eval(feeds) == 3 - 0.75 * step).all()
            assert (y.eval(jax.device_put(feeds, first)) == 3 - 0.75 * step).all()
            if not engines:
                sd.build_engine(y, shapes=[{"x": (2, 3)}]).save(f"{folder}/engine")
            engines[device] = Engine.load(f"{folder}/engine").create_execution_context()
            sd.train_step(feeds)
            assert w._array.devices() == {device}
    for device in (first, other):
        with jax.default_device(device):
            for home, context in engines.items():
                for given in (feeds, jax.device_put(feeds, device), {"x": np.ones((5, 3))}):
                    assert (context.execute(given)["y"] == 3).all()
                    assert context.execute(given, on_device=True)["y"].devices() == {home}


@pytest.mark.gpu
def test_the_cpu_beside_a_gpu(tmp_path):
    check_moving_to(jax.devices("cpu")[0], tmp_path)


def test_a_second_device(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    code = """
import sys, jax
from tests.test_machines import check_moving_to
check_moving_to(jax.devices()[1], sys.argv[1])
"""
    assert in_another_process(code, tmp_path) == ""


def test_float16_gradients_per_example_through_masked_attention():
    def gradients(dtype):
        sd = SameDiff(dtype=dtype)
        x, is_token = (
            sd.placeholder("x", ("batch", 16, 32)),
            sd.placeholder("m", ("batch", 16), bool),
        )
        q = (x @ sd.var("w", normal(32, 32) / 6)).reshape(-1, 16, 2, 16)
        y = sd.nn.dot_product_attention(q, q, q, is_token[:, None, None, :])
        feeds = {x: normal(3, 16, 32), is_token: np.arange(16) < np.array([[16], [9], [4]])}
        return sd.gradient.per_example((y * y).mean(), sd["w"]).eval(feeds)

    exact = gradients("float32")
    assert_allclose(gradients("float16"), exact, atol=0.01 * np.abs(exact).max())


def test_cached_code_is_not_used_with_other_settings(sd, tmp_path):
    y = sd.random.uniform(size=(3,)).rename("y")

    def drawn(engine):
        return engine.create_execution_context(seed=0).execute()["y"].tolist()

    engine = sd.build_engine(y)
    with jax.threefry_partitionable(not jax.config.jax_threefry_partitionable):
        engine.save(tmp_path / "engine")
        assert drawn(Engine.load(tmp_path / "engine")) == drawn(sd.build_engine(y)) != drawn(engine)


@pytest.mark.slow
def test_a_checkout_without_links_and_an_upgrade_that_keeps_times(tmp_path):
    for folder in ("samediff", "ops"):
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True)
    (tmp_path / "samediff/ops").unlink()
    (tmp_path / "samediff/ops").write_text("../ops")
    code = """
import os, platform, samediff
platform.node = lambda: str(os.getpid())
if not os.path.exists("engine"):
    sd = samediff.SameDiff()
    sd.build_engine(sd.math.square(sd.placeholder("x", ())).rename("y")).save("engine")
    print(sd["y"].location.file)
engine = samediff.Engine.load("engine")
(variant,) = engine._router.variants()
print(engine.create_execution_context().execute({"x": 3})["y"], variant.was_compiled)
"""

    def run():
        done = subprocess.run(
            [sys.executable, "-B", "-c", code], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    assert run() == ["<string>", "9.0", "False"]
    assert run() == ["9.0", "False"]  # on a host of another name
    source = tmp_path / "ops/math/unary.py"
    times = source.stat()
    source.write_text(source.read_text().replace("lambda x: x * x,", "lambda x: x * x * x,"))
    os.utime(source, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert run() == ["27.0", "True"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_told_to_spawn():
    code = """
import os, signal, samediff
sd = samediff.SameDiff()
y = -sd.placeholder("x", ())
context = sd.build_engine(y).create_execution_context()
y.eval({"x": 1})
if not os.fork():
    signal.alarm(20)
    for run in (context.execute, y.eval, (y + 1).eval):
        try:
            run({"x": 1})
        except samediff.SameDiffError as error:
            print(error, flush=True)
    os._exit(0)
os.wait()
"""
    assert in_another_process(code).count("multiprocessing.get_context('spawn')") == 3


def test_sharded_weights_and_unused_tensors_of_other_types(sd, tmp_path):
    a, b = sd.var("a", [0.0]), sd.var("b", [0.0])
    shards = {"a": "one.safetensors", "b": "two.safetensors", "scale": "two.safetensors"}
    safetensors.torch.save_file({"a": torch.ones(1)}, tmp_path / shards["a"])
    second = {"b": 2 * torch.ones(1), "scale": torch.ones(1).to(torch.float8_e4m3fn)}
    safetensors.torch.save_file(second, tmp_path / shards["b"])
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": shards}, indent=2), "utf-8-sig", newline="\r\n")
    with pytest.raises(SameDiffError, match="Only in the file: 'scale'"):
        sd.load_weights(index)
    assert sd.load_weights(index, strict=False) == ["a", "b"]
    assert (a.value, b.value) == (1, 2)
    (tmp_path / shards["a"]).unlink()
    with pytest.raises(SameDiffError, match=r"Cannot read .*one\.safetensors"):
        sd.load_weights(index)
    for text in ('{"weight_map": {"a": "../one.safetensors"}}', '{"layers": 2}', "[", "[]"):
        index.write_text(text)
        with pytest.raises(SameDiffError, match="is no index of shards"):
            sd.load_weights(index)


def test_a_url_is_passed_on_or_refused(sd, monkeypatch, tmp_path):
    opened = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "tensorboard.summary", SimpleNamespace(Writer=opened.append))
    sd.set_loss_variables(sd.var("w", 1.0) * sd.placeholder("x", ("batch",)))
    sd.set_training_config(TrainingConfig(optax.sgd(0.1)))
    sd.fit({"x": [1.0]}, listeners=TensorBoard("gs://bucket/logs"))
    assert opened == ["gs://bucket/logs"]
    with pytest.raises(SameDiffError, match="is a URL"):
        sd.save("gs://bucket/model")


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    ("driver", "cards", "extra"),
    [("580.65", "9.0", "cuda"), ("580.65", "9.0 7.0", "cuda12"), ("550.54", "8.6", "cuda12")],
)
def test_the_extra_suits_the_driver_and_the_card(tmp_path, driver, cards, extra):
    script = f'#!/bin/sh\ncase $1 in *driver*) echo {driver};; *) printf "%s\\n" {cards};; esac'
    (tmp_path / "nvidia-smi").write_text(script)
    (tmp_path / "nvidia-smi").chmod(0o755)
    path = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    command = ["make", "--dry-run", "--always-make", ".venv/installed"]
    plan = subprocess.check_output(command, cwd=ROOT, env=os.environ | path, text=True)
    assert f'".[{extra}]"' in plan
