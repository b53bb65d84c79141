"""Files as users have them: as text, cut short, damaged, incomplete, or of another kind."""

import contextlib
import gzip
import shutil

import pytest
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from samediff import SameDiff, SameDiffError
from samediff.tensorflow.checkpoints import CheckpointReader, masked_checksum
from samediff.tensorflow.messages import SavedModel
from tests.tensorflow_.cases import floats
from tests.tensorflow_.kit import STEPPING, const, graph, node

SMALL = graph(const("größe", [1, 2]), node("y", "Neg", "größe"))
INDEX, SHARD = "variables/variables.index", "variables/variables.data-00000-of-00001"
KEY = "mixer/.ATTRIBUTES/VARIABLE_VALUE"
many = settings(max_examples=max(150, 10 * settings.default.max_examples))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STEPPING, tmp_path / "model")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_as_editors_save_it(tmp_path, encoding):
    text = "# a comment\n\n" + text_format.MessageToString(SMALL, as_utf8=True)
    (tmp_path / "graph.pb").write_text(text, encoding, newline="\r\n")
    assert SameDiff.from_tensorflow(tmp_path / "graph.pb")["größe"].value.tolist() == [1, 2]


def test_a_saved_model_as_text_or_by_its_file(folder):
    file = folder / "saved_model.pb"
    assert "y" in SameDiff.from_tensorflow(file)
    text = text_format.MessageToString(SavedModel.FromString(file.read_bytes()))
    file.rename(file.with_suffix(".pbtxt")).write_text(text)
    assert_array_equal(SameDiff.from_tensorflow(folder)["mixer"].value, floats(4, 4) / 2)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (SMALL.SerializeToString()[:-3], "cut short or damaged"),
        (text_format.MessageToString(SMALL).encode()[:-9], "cut short or damaged"),
        ((STEPPING / "saved_model.pb").read_bytes()[:999], "cut short or damaged"),
        (b"PK\x03\x04...", r"\.keras file.*model\.export"),
        (b"\x89HDF\r\n", r"\.h5 file.*model\.export"),
        (b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
        (gzip.compress(b"x", mtime=0), "Unpack it"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"\x08\x09\x12\x07pytorch", "If it is ONNX"),
        (b"node { a " + b"{ a " * 5000, "cut short or damaged"),
    ],
    ids=range(11),
)
def test_another_kind_of_file_is_named(tmp_path, data, message):
    (tmp_path / "model.pb").write_bytes(data)
    with pytest.raises(SameDiffError, match=message):
        SameDiff.from_tensorflow(tmp_path / "model.pb")


def flipped(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (SHARD, None, "shard .*data-00000-of-00001' is missing"),
        (INDEX, None, "index .* is missing"),
        ("saved_model.pb", None, "has no saved_model.pb"),
        (SHARD, lambda data: flipped(data, 9), "the tensor 'mixer.*' has a bad checksum"),
        (SHARD, lambda data: data[:30], "cut short"),
        (SHARD, lambda data: b"version https://git-lfs", "git lfs pull"),
        (INDEX, lambda data: flipped(data, 9), "a block has a bad checksum"),
        (INDEX, lambda data: data[:-1], "cut short"),
    ],
)
def test_a_damaged_folder(folder, name, change, message):
    file = folder / name
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    with pytest.raises(SameDiffError, match=message):
        SameDiff.from_tensorflow(folder)


def test_the_folder_above_is_told_where_to_look(folder):
    with pytest.raises(SameDiffError, match=r"Give the folder .*model'"):
        SameDiff.from_tensorflow(folder.parent)


def test_nothing_outside_the_folder_is_read_but_a_download_cache_works(folder, tmp_path):
    (blobs := tmp_path / "blobs").mkdir()

    def link(name):
        (folder / name).symlink_to((folder / name).rename(blobs / name.replace("/", "_")))

    link(SHARD)
    with pytest.raises(SameDiffError, match="links outside the model's folder"):
        SameDiff.from_tensorflow(folder)
    link(INDEX)
    link("saved_model.pb")
    assert "y" in SameDiff.from_tensorflow(folder)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return shutil.copytree(STEPPING, tmp_path_factory.mktemp("fuzz") / "model")


EDITS = st.lists(
    st.tuples(st.integers(0, 10**4), st.integers(0, 3), st.binary(max_size=6)),
    min_size=1,
    max_size=3,
)


def edited(data, edits):
    for place, length, new in edits:
        place %= len(data) or 1
        data = data[:place] + new + data[place + length :]
    return data


def read(folder, files):
    for name in (INDEX, SHARD):
        (folder / name).write_bytes(files.get(name, (STEPPING / name).read_bytes()))
    checkpoint = CheckpointReader(folder / "saved_model.pb")
    return checkpoint.objects(), checkpoint.read(KEY)


@many
@given(st.sampled_from([INDEX, SHARD]), EDITS)
def test_damage_gives_an_error_or_the_true_values(scratch, name, edits):
    with contextlib.suppress(SameDiffError):
        objects, mixer = read(scratch, {name: edited((STEPPING / name).read_bytes(), edits)})
        assert_array_equal(mixer, floats(4, 4) / 2)
        assert objects == read(scratch, {})[0]


@many
@given(st.lists(st.tuples(st.integers(0, 10**4), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_wrong_index_with_a_right_checksum_gives_an_error_or_the_true_bytes(scratch, changes):
    index = bytearray((STEPPING / INDEX).read_bytes())
    ends = (
        n
        for n in range(len(index))
        if masked_checksum(bytes(index[:n])).to_bytes(4, "little") == index[n : n + 4]
    )
    end = next(ends)
    for place, byte in changes:
        index[place % end] = byte
    index[end : end + 4] = masked_checksum(bytes(index[:end])).to_bytes(4, "little")
    with contextlib.suppress(SameDiffError):
        assert read(scratch, {INDEX: index})[1].tobytes() == (floats(4, 4) / 2).tobytes()


@pytest.mark.slow
@many
@given(st.lists(st.tuples(st.integers(0, 10**5), st.integers(0, 255)), min_size=1, max_size=2))
def test_a_damaged_graph_imports_or_gets_a_message(scratch, changes):
    data = bytearray((STEPPING / "saved_model.pb").read_bytes())
    for place, byte in changes:
        data[place % len(data)] = byte
    read(scratch, {})
    (scratch / "saved_model.pb").write_bytes(data)
    with contextlib.suppress(SameDiffError):
        assert SameDiff.from_tensorflow(scratch).variables()
