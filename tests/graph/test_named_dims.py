"""A dim's name, used as a size or to catch a slip in broadcasting."""

import numpy as np
import pytest

from samediff import SameDiff, SameDiffError


@pytest.mark.parametrize("reloaded", [False, True])
def test_a_shape_asks_for_no_other_feed(sd, tmp_path, reloaded):
    for name in "xz":
        sd.cnn.avg_pool(sd.placeholder(name, ("batch", 1, 2)), 2)
    if reloaded:
        sd.save(tmp_path / "graph")
        sd = SameDiff.load(tmp_path / "graph")
    z = sd["z"]
    outputs = [sd.array.ones((z * 2).shape), sd.array.arange(z.shape[0]), sd.random.normal(z)]
    ones, steps, noise = sd.output({z: np.zeros((3, 1, 2))}, outputs).values()
    assert (ones.shape, steps.tolist(), len(np.unique(noise))) == ((3, 1, 2), [0, 1, 2], 6)
    assert [each.name for each in sd.build_engine(outputs).bindings if each.is_input] == ["z"]


@pytest.mark.parametrize("use", [lambda x: x / x.shape[0], lambda x: 2 * x.shape[0]])
def test_a_name_is_no_number(sd, use):
    with pytest.raises(SameDiffError, match=r"sd\.array\.size"):
        use(sd.placeholder("x", ("batch",)))


@pytest.mark.parametrize("time", ["time", 4])
def test_masks_and_weights_on_the_wrong_axes_are_refused(sd, time):
    x, mask = sd.placeholder("x", ("batch", time, 8)), sd.placeholder("m", ("batch", time), bool)
    with pytest.raises(SameDiffError, match=r"mask\[:, None, None, :\]"):
        sd.layers.multi_head_attention(x, 2, mask=mask)
    with pytest.raises(SameDiffError, match=r"weights\[:, None\]"):
        sd.loss.l2_loss(x[..., 0], weights=mask[:, 0])
    assert sd.layers.multi_head_attention(x, 2, mask=mask[:, None, None, :]).shape == x.shape
    assert sd.loss.l2_loss(x[..., 0], weights=mask[:, :1]).shape == ()


def test_a_name_bounds_a_slice(sd):
    short, long = sd.placeholder("short", ("few",)), sd.placeholder("long", (None,))
    assert long[: short.shape[0]].eval({short: [0, 0], long: [1, 2, 3]}).tolist() == [1, 2]


def test_classes_on_another_axis_are_noticed(sd):
    logits = sd.placeholder("logits", ("batch", 3, "height", "width"))
    labels = sd.placeholder("labels", ("batch", "height", "width"), "int32")
    with pytest.raises(SameDiffError, match="pass axis="):
        sd.loss.softmax_cross_entropy(logits, labels)


def test_sizes_stay_known_through_a_transpose(sd):
    """As PyTorch's exporter arranges the widths of a padding."""
    x = sd.placeholder("x", ("batch", 3, "height", 5))
    sizes = sd.array.shape(x).reshape(2, 2).T.reshape(-1)
    assert sd.array.zeros(sizes).shape == ("batch", "height", 3, 5)
