"""The coupling formula, written once and translated for every back end."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ksse.arrays import as_features, positive_number
from ksse.errors import InputError

Value = TypeVar("Value")

FUNCTIONS = ("exp", "expm1", "log1p", "sqrt", "tanh")
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}


def translate(
    formula: str, distance: Value, constant: Callable[[float], Value], apply: Callable[..., Value]
) -> Value:
    """Rebuild `formula` from a back end's own pieces; its text is never executed.

    `apply(name, *operands)` receives add, sub, mul, div, pow, neg or one of `FUNCTIONS`.
    """

    def visit(node: ast.expr) -> Value:
        match node:
            case ast.Name(id="d"):
                return distance
            case ast.Constant(value=int(number) | float(number)):
                return constant(float(number))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return apply("neg", visit(operand))
            case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _OPERATORS:
                return apply(_OPERATORS[type(operator)], visit(left), visit(right))
            case ast.Call(func=ast.Name(id=name), args=[only], keywords=[]) if name in FUNCTIONS:
                return apply(name, visit(only))
        raise InputError(
            f"the affinity formula uses {ast.unparse(node)!r}; it may use only d, numbers, "
            f"+ - * / ** and {', '.join(FUNCTIONS)}"
        )

    try:
        return visit(ast.parse(str(formula).strip(), mode="eval").body)
    except SyntaxError:
        raise InputError(f"the affinity formula {formula!r} is not an expression") from None


@dataclass(frozen=True)
class Affinity:
    """The similarity of two feature values, as a formula in d = |x_i - x_j| / width.

    Couplings are similarities standardised over the edges, then clipped to [-clip, clip], so an
    added constant changes nothing. Prefer the form that is 0 at d = 0: small features then keep
    their digits in float32.
    """

    formula: str
    width: float = 1.0
    clip: float | None = None

    def __post_init__(self) -> None:
        positive_number(self.width, "the affinity's width")
        if self.clip is not None:
            positive_number(self.clip, "the affinity's clip")
        samples = self.similarity(torch.linspace(0, 4 * self.width, 9, dtype=torch.float64))
        if not samples.isfinite().all() or samples.min() == samples.max():
            raise InputError(
                f"the affinity formula {self.formula!r} must be finite for d >= 0 and vary with d"
            )

    @property
    def limit(self) -> float:
        """The largest size of a coupling."""
        return float("inf") if self.clip is None else self.clip

    def similarity(self, difference: torch.Tensor) -> torch.Tensor:
        return translate(
            self.formula,
            difference.abs() / self.width,
            difference.new_tensor,
            lambda name, *operands: getattr(torch, name)(*operands),
        )

    def couplings(self, difference: torch.Tensor, mean: Any, std: Any) -> torch.Tensor:
        """J for feature differences, given the similarities' mean and std over the edges."""
        return ((self.similarity(difference) - mean) / std).clamp_(-self.limit, self.limit)

    def edge_couplings(self, features: Any, edges: torch.Tensor) -> torch.Tensor:
        """J as an (edges, channels) float64 tensor; zeros for a channel that does not vary."""
        values = as_features(features).double()
        difference = values[edges[:, 0]] - values[edges[:, 1]]
        std, mean = torch.std_mean(self.similarity(difference), dim=0, correction=0)
        return self.couplings(difference, mean, std.where(std > 0, torch.inf))


class PaperAffinity(Affinity):
    """The paper's 1 / (1 + d), less 1."""

    def __init__(self, width: float = 1.0, clip: float | None = None) -> None:
        super().__init__("-d / (1 + d)", width, clip)


class GaussianAffinity(Affinity):
    """exp(-d^2 / 2), less 1."""

    def __init__(self, width: float = 1.0, clip: float | None = None) -> None:
        super().__init__("expm1(-0.5 * d * d)", width, clip)
