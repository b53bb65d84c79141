"""Dims of inputs that follow from others, as a mask's length is the past's plus the new tokens'."""

import ast
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from samediff.compiler.padding.sizes import Size, Varying
from samediff.compiler.phases import OpenProgram

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


@dataclass(frozen=True)
class NamedFormula:
    """A dim whose name is arithmetic on other names, such as "past + 1"."""

    text: str

    def __call__(self, sizes: Mapping[str, Size]) -> Size:
        def value(node: ast.expr) -> Size:
            if isinstance(node, ast.BinOp):
                return _OPERATORS[type(node.op)](value(node.left), value(node.right))
            if isinstance(node, ast.Constant) and type(node.value) is int:
                return node.value
            return sizes[ast.unparse(node)]

        return value(ast.parse(self.text.strip(), mode="eval").body)

    def reads_only(self, names: Collection[str]) -> bool:
        """Whether the text is a formula, and of these names."""
        try:
            self(dict.fromkeys(names, 1009))
        except (SyntaxError, KeyError, ValueError, ArithmeticError, RecursionError):
            return False
        return any(name in self.text for name in names)


@dataclass(frozen=True)
class WeightedSum:
    """A constant, plus so many times each of some dims."""

    constant: int
    terms: tuple[tuple[str, int], ...]

    def __call__(self, sizes: Mapping[str, Size]) -> Size:
        return sum((sizes[name] * factor for name, factor in self.terms), self.constant)


def forced_sums(
    program: OpenProgram, ranges: Mapping[str, range], candidates: Sequence[str]
) -> dict[str, WeightedSum]:
    """The candidates that are a sum of other dims wherever the program can run.

    Sizes below 2 are left out, since a size of 1 stretches to any.
    """
    free = [name for name in ranges if isinstance(program.sizes[name], Varying)]
    columns = dict(zip(free, np.meshgrid(*(ranges[k] for k in free), indexing="ij"), strict=True))
    by_axis = {program.sizes[k].axes[0]: columns[k] - ranges[k].start for k in free}
    holds = np.all([column > 1 for column in columns.values()], 0)
    for condition in program.first.conditions:
        holds = holds & condition.table[tuple(by_axis[a] for a in condition.axes)]
    found: dict[str, WeightedSum] = {}
    for name in (name for name in candidates if name in columns):
        others = [k for k in free if k != name and k not in found]
        target = columns[name][holds]
        given = np.stack([np.ones_like(target), *(columns[k][holds] for k in others)], 1)
        if len(set(target)) < 3:
            continue
        constant, *factors = np.linalg.lstsq(given, target)[0].round().astype(int).tolist()
        if (given @ [constant, *factors] == target).all() and min(factors) >= 0:
            terms = tuple((k, n) for k, n in zip(others, factors, strict=True) if n)
            if all(k != name for each in found.values() for k, _ in each.terms):
                found[name] = WeightedSum(constant, terms)
    return found
