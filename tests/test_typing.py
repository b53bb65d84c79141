"""Type checkers and tab completion see every op."""

import rlcompleter

import pytest

from tools import write_namespace_types


def test_the_stub_is_current():
    expected = write_namespace_types.stub()
    assert write_namespace_types.TARGET.read_text() == expected, "Run `make generate`."


def test_tab_completion(sd):
    assert rlcompleter.Completer({"sd": sd}).attr_matches("sd.nn.leaky") == ["sd.nn.leaky_relu("]
    with pytest.raises(AttributeError, match="Did you mean 'tanh'"):
        sd.math.tanhh(1.0)
