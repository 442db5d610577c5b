"""The Kohn-Sham loop: the head sets a field, the spins respond, and the head is fitted again."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch

from ksse.estimators.neighbours import nearest_neighbours, nearest_of
from ksse.estimators.self_consistent import spins
from ksse.estimators.self_consistent.balance import Balance
from ksse.estimators.self_consistent.discriminant import Discriminant, second_moments
from ksse.estimators.self_consistent.geometry import (
    TINY,
    RobustScaling,
    half_whitened,
    principal_axes,
)

MARGIN = 3.0  # the mean lead of a row's best class over its second, in nats
_NEAREST_TO_CRITICAL = 0.95
_MEMBERSHIP_POWER = 2.0  # memberships are m to this power, because the graph blurs them
_FIRST_POWER = 1.3  # lower, because the labels alone are less certain
_RAMP_ROUNDS = 3  # the field grows over these rounds, so that early errors can still be undone
_GUESSES_IN_HEAD = 8  # a class's unlabelled rows together weigh at most this many labels...
_GUESSES_IN_FIELD = 20  # ...and this many as sources on the graph
_CANDIDATES_PER_NEIGHBOUR = 3
_CONVERGED = 0.02  # the mean share of a row's membership that moved in the last round
_MAX_ROUNDS = 20
_LABEL_TOLERANCE = 3e-3  # tighter than the field's: far from a label, m is tiny
_FIELD_TOLERANCE = 3e-2
_FLOOR = 1e-9
_VALUES_PER_GROUP = 1 << 24  # of the (N, K) matrices, solved together
_EXACT_SEARCH_ROWS = 12_000
_LIVE_MATRICES = 7  # of shape (N, K), at the loop's peak

_Positions = tuple[torch.Tensor, torch.Tensor]  # the labelled rows, and their classes


@dataclass(frozen=True)
class LoopSettings:
    classes: int
    neighbours: int
    components: int
    operator: str
    backend: str
    exact: bool = False  # search all pairs and solve all classes at once, however many there are


@dataclass(frozen=True)
class GroundState:
    """The loop's fixed point, with all that is needed to score a row that comes later."""

    scaling: RobustScaling
    axes: torch.Tensor  # (d, D)
    head: Discriminant
    gain: float  # turns the head's cosines into logits
    head_bias: torch.Tensor  # (K,)
    directions: torch.Tensor  # (N, d + 1) the nodes, in the head's metric
    magnetisation: torch.Tensor  # (N, K)
    bias: torch.Tensor  # (K,)
    beta: float
    skewed: float  # as in `Balance`
    rounds: int

    def scores(self) -> torch.Tensor:
        """The nodes' log probabilities (N, K), up to a constant for each."""
        return _log(self.magnetisation) + self.bias

    def extend(self, rows: torch.Tensor, settings: LoopSettings) -> torch.Tensor:
        """Scores of new `rows`, which are overwritten.

        Each comes from its own row of H m = field, with the nodes held still.
        """
        whitened = self.head.whiten(self.scaling.in_place(rows) @ self.axes.to(rows).T)
        field = (self.gain * self.head.cosines(whitened) + self.head_bias.to(whitened)).softmax(1)
        cosines, nodes = nearest_neighbours(
            self.head.directions(whitened),
            self.directions.to(whitened),
            settings.neighbours,
            rows.device,
        )
        weights = spins.neighbour_weights(cosines)
        bonds = spins.bond_weights(settings.operator, self.beta * weights / weights.sum(1, True))
        magnetisation = self.magnetisation.to(rows.device)
        for bond, node in zip(bonds.T, nodes.T, strict=True):
            field.addcmul_(bond[:, None], magnetisation[node])
        return _log(field) + self.bias.to(field)

    def state(self) -> dict[str, Any]:
        fields = _on_host(vars(self))
        scaling, head = (_on_host(vars(fields.pop(name))) for name in ("scaling", "head"))
        return {**fields, "tempering": scaling, "head": head}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        fields = dict(state)
        scaling, head = RobustScaling(**fields.pop("tempering")), Discriminant(**fields.pop("head"))
        return cls(scaling=scaling, head=head, **fields)


def self_consistent_field(
    rows: torch.Tensor, labels: torch.Tensor, settings: LoopSettings
) -> GroundState:
    """Run the loop on `rows` (N, D), overwriting them. The first carry `labels`, of every class."""
    known, device, labels = len(labels), rows.device, labels.to(rows.device)
    labelled = torch.arange(known, device=device), labels
    groups = 1 if settings.exact else math.ceil(len(rows) * settings.classes / _VALUES_PER_GROUP)
    guesses = (len(rows) - known) / settings.classes
    fraction = critical_fraction(known / settings.classes, guesses)
    scaling = RobustScaling.of_rows(rows)
    axes, points = principal_axes(scaling.in_place(rows), settings.components)
    weights = torch.ones(len(rows), device=device)
    weights[:known] = max(1, guesses / _GUESSES_IN_HEAD)
    moments = second_moments(points, weights)

    def response(cosines: torch.Tensor, neighbours: torch.Tensor) -> spins.Response:
        coupling = spins.couplings(cosines, neighbours)
        return spins.Response.below_critical(
            coupling, fraction, settings.operator, settings.backend, device
        )

    def refit(memberships: torch.Tensor) -> tuple[Discriminant, torch.Tensor]:
        members = _with_labels(memberships, labelled, 1) * weights[:, None]
        return Discriminant.fit(points, members, moments), members

    # The labels alone give the first field, on a graph that knows no classes yet.
    count = settings.neighbours
    exact = settings.exact or len(rows) <= _EXACT_SEARCH_ROWS
    cosines, candidates = spins.shortlist(
        half_whitened(points), _CANDIDATES_PER_NEIGHBOUR * count, exact
    )
    field = points.new_zeros(len(rows), settings.classes)
    field[labelled] = (known / settings.classes / labels.bincount().float())[labels]
    respond = response(cosines[:, :count], candidates[:, :count])
    scores = _log(respond(field, _LABEL_TOLERANCE, None, groups))
    balance = Balance.infer(points, labels, _first_head(points, scores, labelled))
    memberships, _ = balance(scores.mul_(_FIRST_POWER), known)
    del scores, field

    magnetisation, rounds = None, 0
    while True:
        head, members = refit(memberships)
        whitened = head.whiten(points)
        if not rounds:  # the neighbours are chosen again, in the head's metric
            directions = head.directions(whitened)
            respond = response(*nearest_of(directions, directions, candidates, count))
        cosines = head.cosines(whitened, members)
        gain = MARGIN * min(1, (rounds + 1) / _RAMP_ROUNDS) / _typical_margin(cosines, known)
        field, head_bias = balance(cosines.mul_(gain), known)
        del members, cosines
        _with_labels(field, labelled, max(1, guesses / _GUESSES_IN_FIELD))
        magnetisation = respond(field, _FIELD_TOLERANCE, magnetisation, groups)
        del field
        previous = memberships
        memberships, bias = balance(_log(magnetisation).mul_(_MEMBERSHIP_POWER), known)
        moved = float(torch.dist(memberships[known:], previous[known:], 1))
        moved /= 2 * max(len(rows) - known, 1)
        del previous
        rounds += 1
        if rounds >= _RAMP_ROUNDS and (moved <= _CONVERGED or rounds == _MAX_ROUNDS):
            break
    return GroundState(
        scaling,
        axes,
        head,
        gain,
        head_bias,
        head.directions(whitened),
        magnetisation,
        bias / _MEMBERSHIP_POWER,
        respond.beta,
        balance.skewed,
        rounds,
    )


def working_memory(rows: int, channels: int, settings: LoopSettings) -> int:
    """About the most bytes that the loop holds, its input included."""
    per_row = channels + 5 * min(channels, settings.components) + _LIVE_MATRICES * settings.classes
    return 4 * (rows * per_row + 8 * min(rows * max(channels, settings.classes), _VALUES_PER_GROUP))


def critical_fraction(labels: float, guesses: float) -> float:
    """How near to critical to work, given the labelled and unlabelled rows per class.

    Near it a label reaches far, which helps where labels are rare. The fraction falls for classes
    of one or two rows, because their neighbours belong to other classes.
    """
    reach = (1 + guesses / (guesses + labels)) / 2
    return _NEAREST_TO_CRITICAL * reach * (labels + guesses) / (labels + guesses + 2)


def margins(scores: torch.Tensor) -> torch.Tensor:
    """Each row's lead of its best class over the second."""
    best = scores.topk(2).values
    return best[:, 0] - best[:, 1]


def _typical_margin(scores: torch.Tensor, known: int) -> float:
    """Over the unlabelled rows. The labelled count as one more, for when there are none."""
    leads = margins(scores)
    total = leads[known:].sum() + leads[:known].mean()
    return max(float(total) / (len(leads) - known + 1), _FLOOR)


def _with_labels(matrix: torch.Tensor, labelled: _Positions, value: float) -> torch.Tensor:
    """Set the labelled rows, in place, to `value` in their own class and 0 in the others."""
    matrix[: len(labelled[0])] = 0
    matrix[labelled] = value
    return matrix


def _first_head(points: torch.Tensor, scores: torch.Tensor, labelled: _Positions) -> Discriminant:
    """Unweighted and on nearly hard guesses, so that its spread is that of single rows."""
    members = (2 * _MEMBERSHIP_POWER * scores).log_softmax(1).clamp_(min=-30).exp_()
    _with_labels(members, labelled, 1)
    return Discriminant.fit(points, members, second_moments(points, members.sum(1)))


def _log(magnetisation: torch.Tensor) -> torch.Tensor:
    """H^-1 has no negative entry, so only a solve's own error falls below the floor."""
    return magnetisation.clamp(min=TINY).log_()


def _on_host(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: v.cpu() if isinstance(v, torch.Tensor) else v for name, v in fields.items()}
