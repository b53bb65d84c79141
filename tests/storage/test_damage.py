"""A file that is not right gets a SameDiffError that says why, and a failed save loses nothing."""

import contextlib
import copy
import json
import pickle
import resource
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from samediff import SameDiff, SameDiffError
from samediff.graph.registry import registered_ops
from samediff.storage import container, graphs
from samediff.storage.container import read_file, write_file

SAMPLE = Path(__file__).parent / "files/version-1.samediff"
FUZZING = settings(max_examples=25 * settings.default.max_examples)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("damage") / "model.samediff"


@pytest.fixture(scope="module")
def stored():
    return read_file(SAMPLE, "graph")


def with_header(text):
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "cut short"),
        (lambda data: data[:100], "cut short: it has 100 bytes"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data + b"\0", "is damaged"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum does not match"),
        (lambda data: data.replace(b"slope", b"slops"), "checksum does not match"),
        (lambda data: pickle.dumps(list(range(50))), "not a samediff file"),
        (lambda data: (2**40).to_bytes(8, "little") + data[8:], "over the limit of 100 MB"),
        (lambda data: with_header(b'{"a":' + b"[" * 10**5), "deeper than the limit of 64"),
        (lambda data: safetensors.numpy.save({"w": np.ones(1)}), "sd.load_weights"),
    ],
)
def test_the_error_says_what_is_wrong(path, change, message):
    path.write_bytes(change(SAMPLE.read_bytes()))
    with pytest.raises(SameDiffError, match=message):
        SameDiff.load(path)


def test_a_later_version_and_another_kind(path, monkeypatch):
    write_file(path, "engine", {}, {})
    with pytest.raises(SameDiffError, match=r"Engine.load\(path\)"):
        SameDiff.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(container, "FORMAT_VERSION", 99)
        SameDiff().save(path)
    with pytest.raises(SameDiffError, match="format version 99, from a later samediff"):
        SameDiff.load(path)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.complex64])
def test_weights_of_an_unsupported_type(sd, path, dtype):
    sd.var("w", [1.0])
    safetensors.torch.save_file({"w": torch.zeros(1, dtype=dtype)}, path)
    with pytest.raises(SameDiffError, match=r"'w'.*samediff does not support"):
        sd.load_weights(path)


def test_paths_that_cannot_serve(sd, tmp_path):
    for call, message in [
        (lambda: SameDiff.load(tmp_path / "none"), "Cannot read .*No such file"),
        (lambda: SameDiff.load(tmp_path), "not a regular file"),
        (lambda: SameDiff.load(None), "Expected a path"),
        (lambda: sd.save(tmp_path / "none/model"), "Cannot write .*No such file"),
        (lambda: sd.save(tmp_path), "not a regular file"),
    ]:
        with pytest.raises(SameDiffError, match=message):
            call()


def test_a_file_cannot_make_the_loader_import(path, stored, monkeypatch, tmp_path):
    (tmp_path / "lure.py").write_text("class Op: pass")
    monkeypatch.syspath_prepend(tmp_path)
    document = json.loads(json.dumps(stored.document).replace('"stop_gradient"', '"lure.Op"'))
    write_file(path, "graph", document, stored.tensors)
    with pytest.raises(SameDiffError, match=r"No op is registered as 'lure.Op'"):
        SameDiff.load(path)
    assert "lure" not in sys.modules


@pytest.mark.parametrize("limit", ["DEEPEST_BODY", "MOST_NODES"])
def test_limits_on_bodies_hold_for_saving_and_loading(path, monkeypatch, limit):
    sd = SameDiff.load(SAMPLE)
    monkeypatch.setattr(graphs, limit, 1)
    for call in (lambda: sd.save(path), lambda: SameDiff.load(SAMPLE)):
        with pytest.raises(SameDiffError, match="past a limit of the file format"):
            call()


def test_running_out_of_space_leaves_the_previous_file(sd, tmp_path):
    sd.save(path := tmp_path / "model")
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    sd.var("w", np.ones(4_000_000))
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000_000, limits[1]))
    try:
        with pytest.raises(SameDiffError, match=r"Cannot write .*unchanged"):
            sd.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_saving_keeps_a_link_and_the_permissions(sd, tmp_path):
    target, link, plain = tmp_path / "target", tmp_path / "link", tmp_path / "plain"
    plain.touch()
    sd.save(target)
    assert target.stat().st_mode == plain.stat().st_mode
    target.chmod(0o640)
    link.symlink_to(target)
    sd.var("w", 1.0)
    sd.save(link)
    assert link.is_symlink() and "w" in SameDiff.load(target)
    assert target.stat().st_mode & 0o777 == 0o640


@FUZZING
@given(rng=st.randoms(use_true_random=True), removed=st.integers(0, 4), added=st.binary(max_size=4))
def test_changed_bytes_never_load_as_another_graph(path, stored, rng, removed, added):
    data = SAMPLE.read_bytes()
    at = rng.choice([rng.randrange(200), rng.randrange(len(data)), len(data) - rng.randrange(2000)])
    path.write_bytes(data[:at] + added + data[at + rng.choice([removed, len(added)]) :])
    with contextlib.suppress(SameDiffError):
        SameDiff.load(path)
        assert read_file(path, "graph").checksum == stored.checksum


_WORDS = st.sampled_from(
    ["op", "tensor", "dtype", "float", "results", "inf", "int32", "constant", "w", "#entropy"]
)
_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 60)
    | st.just(2**70)
    | st.floats(allow_nan=False, allow_infinity=False)
    | _WORDS
    | st.sampled_from(sorted(registered_ops())),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_WORDS, inner, max_size=2),
    max_leaves=4,
)


def places(tree):
    keys = tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ()
    for key in keys:
        yield tree, key
        yield from places(tree[key])


@FUZZING
@given(rng=st.randoms(use_true_random=True), value=_JSON)
def test_a_forged_document_loads_or_is_refused(path, stored, rng, value):
    document = copy.deepcopy(stored.document)
    options = list(places(rng.choice([document, document, document["training"]])))
    parent, key = rng.choice(options)
    alike = [tree[k] for tree, k in options if type(tree[k]) is type(parent[key])]
    parent[key] = rng.choice([value, copy.deepcopy(rng.choice(alike))])
    if rng.random() < 0.1:
        del parent[key]
    write_file(path, "graph", document, stored.tensors)
    try:
        sd = SameDiff.load(path)
    except SameDiffError:
        return
    sd.save(path)
    assert [v.name for v in SameDiff.load(path).variables()] == [v.name for v in sd.variables()]
