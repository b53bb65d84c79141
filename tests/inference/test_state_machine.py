"""Drives contexts through random calls, beside a simple model of them."""

import functools
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from samediff import SameDiff
from samediff.inference import EngineError, ErrorRecorder
from tests.inference.support import batches

RANGES = [(1, 2, 4), (3, 3, 7)]
ARGUMENT, STATE = 3, 9

contexts, sizes = st.integers(0, 2), st.sampled_from([3, 4, 3, 2, 1, 5, 7, 0, 8])


@functools.cache
def scaling(exclusive):
    sd = SameDiff()
    y = (sd.placeholder("x", ("n", 2)) * sd.var("w", 1.0)).rename("y")
    profiles = [{"x": batches(*each, 2)} for each in RANGES]
    options = {"batch_dim": "n", "refittable": True, "exclusive_profiles": exclusive}
    return sd.build_engine(y, profiles, **options)


@dataclass
class Model:
    profile: int
    size: int = -1
    closed: bool = False

    def error_for(self, size):
        if self.closed or self.profile == -1:
            return STATE
        least, _, most = RANGES[self.profile]
        return None if least <= size <= most else ARGUMENT


class Contexts(RuleBasedStateMachine):
    def __init__(self, exclusive):
        super().__init__()
        self.engine, self.exclusive = scaling(exclusive), exclusive
        self.pairs, self.pending, self.calls = [], [], 0
        self.refit(1)
        for _ in range(3):
            self.pairs.append(self.new_pair())

    def teardown(self):
        for context, _ in self.pairs:
            context.close()

    def is_held(self, profile, asker=None):
        others = (model for _, model in self.pairs if model is not asker and not model.closed)
        return self.exclusive and any(model.profile == profile for model in others)

    def new_pair(self):
        return self.engine.create_execution_context(strict=True), Model(-self.is_held(0))

    def rows(self, size):
        self.calls += 1
        return np.arange(2 * size, dtype="float32").reshape(size, 2) + self.calls

    def attempt(self, context, code, method, *arguments):
        """The call's result, once it has failed or not as the model says."""
        call, recorder = getattr(context, method), context.error_recorder
        if code is None:
            return call(*arguments)
        if recorder:
            assert call(*arguments) in (False, None)
            assert [error.code for error in recorder.errors] == [code]
            recorder.clear()
        else:
            with pytest.raises(EngineError) as caught:
                call(*arguments)
            assert caught.value.code == code

    @rule(i=contexts, size=sizes)
    def set_dimensions(self, i, size):
        context, model = self.pairs[i]
        if self.attempt(context, model.error_for(size), "set_binding_dimensions", 0, (size, 2)):
            model.size = size

    @rule(i=contexts, size=sizes, method=st.sampled_from(["execute", "enqueue"]))
    def run(self, i, size, method):
        (context, model), x = self.pairs[i], self.rows(size)
        expected = x * self.weight
        if result := self.attempt(context, model.error_for(size), method, {"x": x}):
            model.size, x[...] = size, -1
            self.pending.append((result, expected))

    @rule(i=contexts, size=sizes)
    def run_on_buffers(self, i, size):
        (context, model), x = self.pairs[i], self.rows(size)
        unready = model.closed or -1 in (model.profile, model.size)
        code, y = STATE if unready else None if size == model.size else ARGUMENT, np.zeros_like(x)
        self.attempt(context, code, "execute_v2", [x, y])
        np.testing.assert_array_equal(y, x * (0 if code else self.weight))

    @precondition(lambda self: self.pending)
    @rule(newest=st.booleans())
    def collect(self, newest):
        result, expected = self.pending.pop(-newest)
        outputs = result if isinstance(result, dict) else result.result()
        np.testing.assert_array_equal(outputs["y"], expected, strict=True)

    @rule(i=contexts, profile=st.sampled_from([1, 0, 2]))
    def select(self, i, profile):
        context, model = self.pairs[i]
        is_barred = model.closed or self.is_held(profile, model)
        code = STATE if is_barred else ARGUMENT if profile == 2 else None
        if self.attempt(context, code, "set_optimization_profile", profile):
            model.profile, model.size = profile, model.size if profile == model.profile else -1

    @rule(weight=st.integers(1, 5))
    def refit(self, weight):
        self.weight = weight
        assert self.engine.refit({"w": weight})

    @rule(i=contexts)
    def toggle_recorder(self, i):
        context, _ = self.pairs[i]
        context.error_recorder = None if context.error_recorder else ErrorRecorder()

    @rule(i=contexts, replace=st.sampled_from([True, True, False]))
    def close(self, i, replace):
        context, model = self.pairs[i]
        context.close()
        model.closed = True
        if replace:
            self.pairs[i] = self.new_pair()

    @invariant()
    def agrees_with_the_model(self):
        for context, model in self.pairs:
            assert context.compile_count == 0
            assert not context.error_recorder or context.error_recorder.num_errors == 0
            if not model.closed:
                assert context.optimization_profile == model.profile
                assert context.all_input_dimensions_specified == (model.size != -1)
                assert context.get_binding_dimensions("y") == (model.size, 2)


@pytest.mark.parametrize("exclusive", [False, True])
def test_contexts_follow_the_model(exclusive):
    examples = max(40, settings().max_examples)
    run_state_machine_as_test(lambda: Contexts(exclusive), settings=settings(max_examples=examples))
