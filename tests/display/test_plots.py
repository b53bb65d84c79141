import base64
import copy
import pickle
import sys
import xml.etree.ElementTree as ET

import numpy as np
import pytest
from matplotlib.figure import Figure

from samediff import History, SameDiffError
from samediff.display.plots import plot_gradient_flow
from samediff.tables import Table

BAD_FORMULA = r"$\oops{$"


@pytest.fixture
def ax():
    return Figure().subplots()


def test_history_plots_losses_and_scalar_metrics(ax):
    validation = {"loss": [9.0, 0.2], BAD_FORMULA: [0.5, 0.9], "matrix": [np.eye(2)] * 2}
    assert History([8.0, 0.1], validation).plot(ax) is ax
    left, right = ax.figure.axes
    assert [list(line.get_ydata()) for line in left.lines] == [[8.0, 0.1], [9.0, 0.2]]
    assert [line.get_xydata().tolist() for line in right.lines] == [[[1, 0.5], [2, 0.9]]]
    assert left.get_yscale() == "log"
    ax.figure.draw_without_rendering()  # raises if the name is read as a formula


@pytest.mark.parametrize("loss", [[], [1.0], [-1.0, 0.0, 500.0]])
def test_history_shows_itself(loss):
    assert base64.b64decode(History(loss)._repr_mimebundle_()["image/png"]).startswith(b"\x89PNG")


def test_history_without_matplotlib(monkeypatch):
    for module in ("pyplot", "figure"):
        monkeypatch.setitem(sys.modules, f"matplotlib.{module}", None)
    history = History([2.0, 0.125])
    assert repr(history) == "<History of 2 epochs, loss 0.125>"
    assert ">0.125<" in history._repr_mimebundle_()["text/html"]
    with pytest.raises(SameDiffError, match="pip install matplotlib"):
        history.plot()


def test_gradient_flow_is_the_norm_of_each_layer(sd, ax):
    x = sd.placeholder("x", (1, 2))
    sd.set_loss_variables(sd.layers.dense(x, 1, name="a/b").sum() + 7 * sd.var("w", 1.0))
    assert sd.plot_gradient_flow({"x": [[2, 2]]}, ax) is ax
    assert [label.get_text() for label in ax.get_yticklabels()] == ["a/b", "w"]
    np.testing.assert_allclose(ax.lines[0].get_xdata(), [3, 7])


def test_gradient_flow_names_what_a_logarithm_cannot_show(ax):
    gradients = {"fc.weight": [0.0], "fc.bias": [0.0], BAD_FORMULA: [np.nan], "big": [6e4, 6e4]}
    plot_gradient_flow({k: np.array(v, "float16") for k, v in gradients.items()}, ax)
    notes = [(text.get_text(), text.get_position()[1]) for text in ax.texts]
    assert notes == [("zero", 0), ("not finite", 1)]
    np.testing.assert_allclose(ax.lines[0].get_xdata()[2], 6e4 * 2**0.5)
    ax.figure.draw_without_rendering()


def test_a_table_is_text_in_html_too():
    table = Table(("Name", "ms"), [('<b>"&', "1.5"), ("a\nb", "10")], "<i>")
    assert table.splitlines() == ["Name   ms", '<b>"&  1.5', "a\\nb   10", "<i>"]
    page = ET.fromstring(table._repr_html_())
    assert list(page.itertext()) == ["Name", "ms", '<b>"&', "1.5", "a\\nb", "10", "<i>"]
    assert [cell.get("style") for cell in page.iter("th")] == [
        "text-align:left",
        "text-align:right",
    ]
    for twin in (copy.deepcopy(table), pickle.loads(pickle.dumps(table))):
        assert twin._repr_html_() == table._repr_html_()
