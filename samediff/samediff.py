"""SameDiff: the face of the library."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Self, overload

from samediff import layers, persistence
from samediff.compiler import CompilerOptions
from samediff.diagnostics.blockers import GradientReport, explain_gradient
from samediff.diagnostics.non_finite import NonFinite, default_targets, find_non_finite
from samediff.display.drawing import Drawing, draw
from samediff.display.plots import plot_gradient_flow
from samediff.display.summary import summarise
from samediff.errors import SameDiffError
from samediff.evaluation.runner import Runner
from samediff.evaluation.to_jax import to_jax
from samediff.graph import Dim, DTypeLike, Operand, SDVariable, VariableType, surgery
from samediff.graph.graph import Namespace
from samediff.graph.java_names import JavaStatic, advice
from samediff.graph.traversal import leaves, unread
from samediff.graph.types import HostArray
from samediff.graph.variable import Feeds
from samediff.importing.tensors import output_names
from samediff.inference import Engine
from samediff.inference.plan import Plan, Settings
from samediff.layers.initializers import Initializer
from samediff.layers.weights import make_state, make_variable, set_frozen
from samediff.ops.control import functional, vectorising
from samediff.ops.control.loop import Loop
from samediff.ops.gradient import derivatives
from samediff.ops.gradient.results import floats
from samediff.ops.namespaces import OpGraph
from samediff.ops.printing import printed
from samediff.ops.substitution import substitute
from samediff.quantization import editing
from samediff.storage.container import PathLike
from samediff.storage.weights import load_weights, save_weights
from samediff.training import History, Listener, TrainingConfig, updates
from samediff.training.averaging import averaged_weights
from samediff.training.evaluation import Evaluator, Metrics
from samediff.training.fitting import Fit
from samediff.training.log import Logged
from samediff.training.trainer import Trainer

if TYPE_CHECKING:
    from samediff.namespace_types import Layers

Named = str | SDVariable


class SameDiff(OpGraph):
    """A graph of variables, with the means to evaluate, differentiate, train and serve it.

    `seed` decides initial weights, shuffling and random draws. `dtype` is the default float type.
    """

    layers: Layers

    def __init__(self, seed: int = 0, dtype: DTypeLike = "float32") -> None:
        super().__init__(seed, dtype)
        vars(self)["layers"] = Namespace(self, layers)
        self._losses: tuple[SDVariable, ...] = ()
        self._gradients: dict[Hashable, Sequence[SDVariable]] = {}
        self._runner = Runner(self, CompilerOptions())
        self._trainer = Trainer(self)

    # Building

    def var(
        self,
        name: str,
        value: Any = None,
        *,
        shape: Iterable[Dim] | int | None = None,
        init: Initializer | None = None,
        dtype: DTypeLike | None = None,
    ) -> SDVariable:
        """A trained variable, from a `value`, or from a `shape` and an initialiser.

        `init` is "xavier" (the default), "he", "lecun", each also with "_uniform", "orthogonal",
        "normal", "uniform", "zeros", "ones", a number, or a function of a NumPy generator and
        the shape.
        """
        return self._build(make_variable, name, value, shape, init, dtype)

    def state(self, name: str, value: Any, *, dtype: DTypeLike | None = None) -> SDVariable:
        """A variable that no optimiser touches. `update` says how training changes it."""
        return self._build(make_state, name, value, dtype)

    def current_step(self) -> SDVariable:
        """The training steps finished so far, as an int32 scalar of the graph."""
        return self.array.identity(self._step)

    def print(self, x: Operand, label: str | None = None) -> SDVariable:
        """`x` again, printed whenever it is computed, inside loops too. Use the result."""
        return self._build(printed, x, label)

    def scan(
        self,
        body: Callable[[Any, Any], tuple[Any, Any]],
        init: Any,
        xs: Any = None,
        length: int | SDVariable | None = None,
        reverse: bool = False,
        checkpoint: bool = False,
    ) -> tuple[Any, Any]:
        """Loops `carry, y = body(carry, x)` over the first axis of `xs`, as `lax.scan` does.

        Gives the last carry and the stacked `y`. Each may be nested in tuples, lists and dicts.
        With `checkpoint`, the gradient stores only the carries and computes the rest again.
        """
        return self._build(functional.scan, body, init, xs, length, reverse, checkpoint)

    def while_loop(
        self,
        cond: Callable[[Any], Operand],
        body: Callable[[Any], Any],
        init: Any,
        max_iterations: Operand | None = None,
    ) -> Any:
        """Repeats `carry = body(carry)` while `cond(carry)`, as `lax.while_loop` does.

        It has a gradient only if `max_iterations`, a constant or a fed value, bounds it.
        """
        return self._build(functional.while_loop, cond, body, init, max_iterations)

    def cond(self, pred: Operand, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        """The result of one of two functions. What the other builds is not computed."""
        return self._build(functional.cond, pred, if_true, if_false)

    def add_loop(self) -> Loop:
        """Starts a loop that is wired part by part, as in TensorRT."""
        return Loop(self)

    # Transforming

    @overload
    def substitute(self, outputs: Named, values: Mapping[Any, Operand]) -> SDVariable: ...  # type: ignore[overload-overlap]
    @overload
    def substitute(
        self, outputs: Sequence[Named], values: Mapping[Any, Operand]
    ) -> list[SDVariable]: ...
    def substitute(self, outputs: Any, values: Mapping[Any, Operand]) -> Any:
        """`outputs` computed from other values, as new variables; a list for a list.

        Each key, a weight, an input or any other variable, is replaced by its value, all at once.
        The rest of the graph stays as it is, and the copies make the same random draws.
        """
        results = self._build(substitute, [self[name] for name in _flat([outputs])], values)
        return results if isinstance(outputs, list | tuple) else results[0]

    def vmap(
        self, function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0
    ) -> Callable[..., Any]:
        """A function that applies `function` to all slices of its arguments, as `jax.vmap` does.

        `function` builds nodes for one slice, and is called once. Weights that it makes are shared
        by all slices, and each slice has its own random draws.
        """
        mapped: Callable[..., Any] = vectorising.vmap(self, function, in_axes, out_axes)
        return mapped

    # Looking

    def summary(self) -> str:
        """A table of the graph's variables."""
        return summarise(self)

    def draw(
        self,
        *outputs: Named | Sequence[Named],
        depth: int | None = None,
        gradient: tuple[Named, Named] | None = None,
    ) -> Drawing:
        """A picture of what `outputs` need, or of the whole graph, with deeper scopes folded.

        `gradient=(loss, variable)` marks that gradient's path, and the places where it stops.
        """
        if gradient is not None and (not isinstance(gradient, tuple | list) or len(gradient) != 2):
            raise SameDiffError("gradient is a pair: sd.draw(gradient=(loss, variable)).")
        pair = None if gradient is None else (self[gradient[0]], self[gradient[1]])
        return draw(self, [self[name] for name in _flat(outputs)], depth=depth, gradient=pair)

    def plot_gradient_flow(self, feeds: Feeds | None = None, ax: Any = None) -> Any:
        """Plots each layer's gradient norm in training mode; gives the axes. Needs `matplotlib`."""
        return plot_gradient_flow(self.calculate_gradients(feeds, training=True), ax)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return self.draw()._repr_mimebundle_(**options)

    # Editing

    def cut(self, *outputs: Named | Sequence[Named], inputs: Named | Sequence[Named] = ()) -> None:
        """Drops all that `outputs` do not need, such as a model's old head and its weights.

        Each of `inputs` becomes a placeholder of the same name. Look variables up again afterwards.
        """
        starts = [self[name] for name in _flat([inputs])]
        ends = self._find(outputs, "output")
        rules = updates.needed_beside(self, ends, starts)
        self._edited(self._build(surgery.cut, self, [*ends, *rules], starts))

    def replace(self, match: surgery.Match, build: surgery.Build) -> None:
        """Makes all that reads a matched value read `build(value)` instead.

        `match` is a variable, a name, a pattern with `*`, or a test on variables. What is
        downstream is made again under the same names, so look variables up again afterwards, and
        call `grad` only then; a warning names the derivatives that the edit makes wrong.
        """
        self._edited(self._build(surgery.replace, self, match, build))

    def quantize(
        self,
        scheme: str,
        data: Any = None,
        outputs: Named | Sequence[Named] | None = None,
        skip: Named | Sequence[Named] = (),
        batch_size: int | None = None,
    ) -> str:
        """Makes the products that `outputs` need round their weights, and gives a table of them.

        `scheme` is "int8_weights", "int4_weights", or "int8" or "float8", which round the inputs
        too, and calibrate on `data`, as for `evaluate`. `outputs` are by default the loss, or with
        none all that nothing reads. `skip` names products, weights, scopes or patterns to leave.
        This is an edit, as `replace` is. Gradients pass straight through, so `fit` still trains.
        """
        ends = self._losses or unread(self.variables()) if outputs is None else [outputs]
        keys = [key if isinstance(key, str) else key.name for key in _flat([skip])]
        arguments = self._find(ends, "output"), scheme, data, keys, batch_size
        successors, report = self._build(editing.quantize, *arguments)
        self._edited(successors)
        return report

    # Evaluating

    @property
    def compiler_options(self) -> CompilerOptions:
        """How this graph is compiled. Assign new options to change them."""
        return self._runner.options

    @compiler_options.setter
    def compiler_options(self, options: CompilerOptions) -> None:
        if not isinstance(options, CompilerOptions):
            raise SameDiffError(f"Expected a CompilerOptions, but got {options!r}.")
        self._runner = Runner(self, options)
        self._changed()

    def output(
        self, feeds: Feeds | None, *outputs: Named | Sequence[Named], training: bool = False
    ) -> dict[str, HostArray]:
        """The values of several variables from one run, by name."""
        variables = self._find(outputs, "output")
        return dict(
            zip((v.name for v in variables), self._run(feeds, variables, training), strict=True)
        )

    # Differentiating

    @overload
    def grad(self, target: Named | Sequence[Named], wrt: Named) -> SDVariable: ...  # type: ignore[overload-overlap]
    @overload
    def grad(self, target: Named | Sequence[Named], wrt: Sequence[Named]) -> list[SDVariable]: ...
    def grad(self, target: Any, wrt: Any) -> Any:
        """The gradient of the sum of `target`, as a new variable; a list for a list.

        It is zeros where the gradient is blocked or there is no path.
        """
        return self._build(derivatives.grad, target, wrt)

    def set_loss_variables(self, *losses: Named | Sequence[Named]) -> None:
        """Says what training minimises: the sum of these."""
        self._losses = tuple(self._build(floats, self._find(losses, "loss"), "The loss"))

    @property
    def loss_variables(self) -> list[SDVariable]:
        """What `set_loss_variables` set."""
        return list(self._losses)

    def calculate_gradients(
        self, feeds: Feeds | None, *wrt: Named | Sequence[Named], training: bool = False
    ) -> dict[str, HostArray]:
        """The gradients of the loss, by name; with no `wrt`, for every trainable variable."""
        variables = self._find(wrt or [v for v in self.variables() if v.trainable], "variable")
        if (key := (self._losses, variables)) not in self._gradients:
            self._gradients[key] = self._build(
                derivatives.unlisted_grad, self._required_losses(), variables
            )
        values = self._run(feeds, tuple(self._gradients[key]), training)
        return dict(zip((v.name for v in variables), values, strict=True))

    def freeze(self, *names: Named | Sequence[Named], before: Named | None = None) -> None:
        """Keeps training from changing these variables, scopes or patterns, such as "*/bias".

        `before` adds every variable that the given value is computed from.
        """
        earlier = [] if before is None else leaves([self[before]])
        set_frozen(
            self, _flat(names) + [v for v in earlier if v.kind is VariableType.VARIABLE], True
        )

    def unfreeze(self, *names: Named | Sequence[Named]) -> None:
        """Undoes `freeze`; with no names, for every variable."""
        set_frozen(self, _flat(names) or [v for v in self.variables() if v._frozen], False)

    def explain_gradient(self, loss: Named, variable: Named) -> GradientReport:
        """Says whether a gradient of `loss` reaches `variable`, or what blocks it and where."""
        return self._build(explain_gradient, self[loss], self[variable])

    def find_non_finite(
        self, feeds: Feeds | None = None, *outputs: Named | Sequence[Named], training: bool = False
    ) -> NonFinite | None:
        """The first node that makes a NaN or an infinity, inside loops too; None if none does.

        With no `outputs` it runs the loss and its gradients, or with no loss the whole graph.
        """
        targets = self._find(outputs, "output") if outputs else self._build(default_targets, self)
        return find_non_finite(targets, feeds, training, self.compiler_options)

    def to_jax(
        self, inputs: Sequence[Named], outputs: Named | Sequence[Named], *, training: bool = False
    ) -> Callable[..., Any]:
        """A pure JAX function from one array per input to `outputs`; a list for a list.

        Any variable may be an input, weights too; the others keep their present values. It works
        under `jax.jit`, `jax.vmap`, `jax.grad` and `jax.jvp`, with this graph's gradient rules. If
        it draws random numbers it takes `key=`. It cannot raise, so indices are not checked.
        """
        sources = [self[name] for name in _flat([inputs])]
        function = to_jax(sources, self._find([outputs], "output"), training, self.compiler_options)
        if isinstance(outputs, list | tuple):
            return function
        return lambda *arrays, key=None: function(*arrays, key=key)[0]

    # Serving

    def build_engine(
        self,
        outputs: Named | Sequence[Named],
        profiles: Sequence[Mapping[Any, Any]] | None = None,
        precision: str = "float32",
        *,
        tf32: bool | None = None,
        layer_precisions: Mapping[Named, str] | None = None,
        shapes: Sequence[Mapping[Any, Any]] = (),
        batch_dim: str | None = None,
        refittable: bool = False,
        exclusive_profiles: bool = False,
        checks: bool = True,
        padded_dims: Sequence[str] | Mapping[str, Sequence[int] | None] = (),
        updates: Mapping[Any, Named] | None = None,
        merge_requests: bool = False,
    ) -> Engine:
        """A snapshot of `outputs` in inference mode, fused and compiled for serving.

        Args:
            profiles: Each gives every dynamic input a (min, opt, max) of shapes, or of values if
                those decide shapes. `opt` is compiled now. With none, any shape is accepted.
            precision: "float32", "float16" or "bfloat16". Inputs and outputs keep their dtypes.
            tf32: Whether float32 products may use TF32; by default, as in `compiler_options`.
            layer_precisions: The precisions of nodes or scopes that are to differ.
            shapes: More sets of input shapes to compile now.
            batch_dim: One more of `padded_dims`, and the first.
            refittable: Whether `refit` may change the weights, which are else compiled in.
            exclusive_profiles: Whether a profile serves one context at a time, as in TensorRT 8.
            checks: Whether an index out of range is an error.
            padded_dims: Names of dims, or a dict of the sizes to compile for each. A few sizes are
                compiled, and every other size is padded to one of them, with the same results.
            updates: For variables and placeholders, their values after each run. Each context
                keeps its own copy on the device.
            merge_requests: Whether requests that are waiting run as one batch, along the first
                padded dim.
        """
        if not isinstance(updates, Mapping | None):
            raise SameDiffError(
                "updates is a dict from a variable or placeholder to its next value."
            )
        variables, options = self._find([outputs], "output"), self.compiler_options
        settings = Settings(
            outputs=[variable.name for variable in variables],
            profiles=profiles,
            precision=precision,
            layer_precisions={
                k if isinstance(k, str) else k.name: v for k, v in (layer_precisions or {}).items()
            },
            shapes=shapes,
            batch_dim=batch_dim,
            refittable=refittable,
            exclusive_profiles=exclusive_profiles,
            checks=checks,
            tf32=options.tf32 if tf32 is None else tf32,
            disabled_passes=sorted(options.disabled_passes),
            tune_xla=options.tune_xla,
            cache_size=options.cache_size,
            padded_dims=padded_dims or (),
            merge_requests=bool(merge_requests),
        )
        states = {self[x]: self[y] for x, y in (updates or {}).items()}
        return Engine(Plan.of(variables, settings, states))

    # Training

    def set_training_config(self, config: TrainingConfig, *, resume: bool | None = None) -> None:
        """Says how to train.

        With `resume` the optimiser keeps its state, which must suit the new one; without, it starts
        afresh. By default it resumes the first time after `load`, and only then.
        """
        self._trainer.configure(config, resume)

    def update(self, variable: Named, value: Operand | None) -> None:
        """Gives `variable` this value after each training step; None removes the rule.

        All of a step reads the values from before it. The optimiser leaves the variable alone, no
        gradient flows through the rule, and `eval` changes nothing. A new rule replaces the old.
        """
        self._build(updates.set_update, self, variable, value)

    def set_gradients(self, gradients: Mapping[Any, Operand]) -> None:
        """Makes training use these gradients for these weights, in place of the loss's.

        It replaces what an earlier call set, so `{}` undoes it.
        """
        self._build(updates.set_gradients, self, gradients)

    def averaged_weights(self) -> AbstractContextManager[None]:
        """A `with` block in which the weights hold the averages that the config's `ema` keeps.

        `eval`, `evaluate`, `save_weights` and `build_engine` see those. Training is refused.
        """
        return averaged_weights(self._trainer)

    def fit(
        self,
        data: Any,
        epochs: int = 1,
        batch_size: int | None = None,
        shuffle: bool = True,
        *,
        validation: Any = None,
        metrics: Metrics = (),
        listeners: Listener | Iterable[Listener] = (),
        log: Logged = (),
    ) -> History:
        """Trains for `epochs` more epochs, of which the first may be one that was cut short.

        `data` is a dict of arrays with one row per example, keyed like feeds, which is cut into
        batches and shuffled. Or it is an iterable of batches, or a function that gives one.
        `validation` is data too, scored by the loss and `metrics` after each epoch. `log` names
        variables and metrics to measure on the training batches, for `history.training`.
        """
        arguments = data, epochs, batch_size, shuffle, validation, metrics, listeners, log
        return Fit(self._trainer, *arguments).run()

    def train_step(
        self,
        feeds: Feeds | Sequence[Any] | None = None,
        *,
        outputs: Named | Sequence[Named] | None = None,
    ) -> Any:
        """Makes one update, and gives the loss before it.

        With `outputs` it gives a pair: the loss, and their values from the same run, by name.
        If every feed is on the device, it gives JAX arrays without waiting for the step, and a
        loss that is not finite raises from the next call.
        """
        if outputs is None:
            return self._trainer.train_step(feeds, ())[0]
        taps = tuple(self[name] for name in _flat([outputs]))
        surgery.check_current(self, taps)
        loss, values = self._trainer.train_step(feeds, taps)
        return loss, dict(zip((x.name for x in taps), values, strict=True))

    def evaluate(
        self, data: Any, metrics: Metrics = (), batch_size: int | None = None
    ) -> dict[str, Any]:
        """The mean "loss" per example and each metric, in inference mode, on data as for `fit`."""
        return Evaluator(self, data, metrics, batch_size)()

    @property
    def step_count(self) -> int:
        """How many training steps the graph has made, those before it was saved included."""
        self._trainer.settle()
        return int(self._trainer.position.steps)

    @property
    def epoch_count(self) -> int:
        """How many epochs it has finished."""
        self._trainer.settle()
        return self._trainer.epochs

    # Files

    def save(self, path: PathLike) -> None:
        """Writes the graph, its weights and the state of training to one file, atomically."""
        persistence.save(self, path)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """The graph that `save` wrote. Nothing that the file names is imported or run.

        To go on training, call `set_training_config` with the same optimiser.
        """
        return persistence.load_into(cls(), path)

    def copy(self) -> Self:
        """An independent graph with the same weights and config, which trains on as this would."""
        return copy.deepcopy(self)

    def save_weights(self, path: PathLike) -> None:
        """Writes the variables, running statistics included, as safetensors keyed by name."""
        save_weights(self, path)

    def load_weights(self, path: PathLike, strict: bool = True) -> list[str]:
        """Sets variables by name from safetensors or a saved graph, and gives the names set.

        For safetensors in several shards, give their `*.index.json`.
        With `strict`, the names must match. If it fails, no variable has changed.
        """
        return load_weights(self, path, strict)

    # ONNX

    @classmethod
    def from_onnx(
        cls,
        model: str | os.PathLike[str] | bytes | Any,
        seed: int = 0,
        outputs: Sequence[str] | None = None,
    ) -> Self:
        """The graph of an ONNX file or `onnx.ModelProto`, with its names. Needs `onnx`.

        With `outputs`, only what those tensors need is checked and built.
        """
        from samediff.onnx import import_model

        import_model(sd := cls(seed), model, output_names(outputs))
        return sd

    @classmethod
    def from_tensorflow(
        cls,
        model: str | os.PathLike[str] | bytes | Any,
        outputs: Sequence[str] | None = None,
        signature: str | None = None,
        shapes: Mapping[str, Iterable[Dim]] | None = None,
        seed: int = 0,
    ) -> Self:
        """The graph of a SavedModel's folder, or of a frozen GraphDef or its file.

        With `outputs`, only what those tensors need is checked and built. `signature` picks one
        of a SavedModel's, and `shapes` names or fixes the dims of inputs. Needs the extra
        `tensorflow`, but not TensorFlow.
        """
        from samediff.tensorflow import import_model

        import_model(sd := cls(seed), model, output_names(outputs), signature, shapes)
        return sd

    def to_onnx(self, outputs: Sequence[Named]) -> Any:
        """An `onnx.ModelProto` that computes `outputs` in inference mode. Needs `onnx`."""
        from samediff.onnx import export_model

        return export_model(self._find([outputs], "output"))

    if not TYPE_CHECKING:  # type checkers would accept any name
        create, fromFlatFile = JavaStatic(), JavaStatic()

        def __getattr__(self, name):
            hint = "" if name.startswith("_") else advice(name, ["samediff"], dir(self))
            raise AttributeError(f"SameDiff has no {name!r}. {hint}".strip())

    def __copy__(self) -> Self:
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        other = memo[id(self)] = persistence.copy(self)
        vars(other).update(copy.deepcopy(self._added_attributes(), memo))
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the graph's file, and so no config."""
        state = self._added_attributes() or None, {"compiler_options": self.compiler_options}
        return persistence.from_bytes, (type(self), persistence.to_bytes(self)), state

    @classmethod
    def _blank(cls) -> Self:
        """An empty graph, whatever `__init__` a subclass has."""
        sd = cls.__new__(cls)
        SameDiff.__init__(sd)
        return sd

    def _added_attributes(self) -> dict[str, Any]:
        """Those that a subclass or the user has set."""
        own = vars(self._blank())
        return {name: value for name, value in vars(self).items() if name not in own}

    def __repr__(self) -> str:
        return f"<SameDiff with {len(self.variables()):,} variables>"

    def _run(
        self, feeds: Feeds | None, outputs: tuple[SDVariable, ...], training: bool
    ) -> list[HostArray]:
        return self._runner.run(feeds, outputs, training)

    def _changed(self) -> None:
        if self._runner.signatures:
            self._runner = Runner(self, self._runner.options)
        self._gradients.clear()
        self._trainer.forget_programs()

    def _edited(self, successors: surgery.Successors) -> None:
        self._losses = tuple(successors[loss] for loss in self._losses if loss in successors)
        self._interface = self._interface.after_edit(successors)
        updates.follow_edit(self, successors)
        self._trainer.optimiser_state.forget_dropped()
        self._changed()

    def _find(self, names: Iterable[Named | Sequence[Named]], what: str) -> tuple[SDVariable, ...]:
        variables = tuple(self[name] for name in _flat(names))
        if not variables:
            raise SameDiffError(f"Name at least one {what}.")
        return variables

    def _required_losses(self) -> tuple[SDVariable, ...]:
        if not self._losses:
            raise SameDiffError("The graph has no loss. Call sd.set_loss_variables(loss) first.")
        return self._losses


def _flat(names: Iterable[Any]) -> list[Named]:
    return [name for item in names for name in (item if isinstance(item, list | tuple) else [item])]
