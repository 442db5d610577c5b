"""The Kohn-Sham loop: the head sets a field, the spins respond, and the head is fitted again."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.nn.functional import one_hot

from ksse.estimators.neighbours import nearest_neighbours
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
_SHARPNESS = 2.0  # memberships are m to this power, because the graph blurs them
_FIRST_SHARPNESS = 1.3  # the labels alone are less sure
_COOLING_ROUNDS = 3  # the field grows to full strength over these, so that early errors can melt
_GUESSES_IN_HEAD = 8  # a class's unlabelled rows together weigh at most this many labels...
_GUESSES_IN_FIELD = 20  # ...and this many as sources on the graph
_CANDIDATES_PER_NEIGHBOUR = 3
_SETTLED = 0.02  # the mean share of a row's membership that moved in the last round
_MAX_ROUNDS = 20
_LABEL_TOLERANCE = 3e-3  # tighter than the field's: far from a label, m is tiny
_FIELD_TOLERANCE = 3e-2
_FLOOR = 1e-9


@dataclass(frozen=True)
class LoopSettings:
    classes: int
    neighbours: int
    components: int
    operator: str
    backend: str


@dataclass(frozen=True)
class GroundState:
    """Where the loop settled, with all that is needed to score a row that comes later."""

    tempering: RobustScaling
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
        whitened = self.head.whiten(self.tempering.in_place(rows) @ self.axes.to(rows).T)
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
        parts = {name: _on_host(vars(getattr(self, name))) for name in ("tempering", "head")}
        return {**_on_host(vars(self)), **parts}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        tempering, head = RobustScaling(**state["tempering"]), Discriminant(**state["head"])
        return cls(**{**state, "tempering": tempering, "head": head})


def self_consistent_field(
    rows: torch.Tensor, labels: torch.Tensor, settings: LoopSettings
) -> GroundState:
    """Run the loop on `rows` (N, D), overwriting them. The first carry `labels`, of every class."""
    known, device, labels = len(labels), rows.device, labels.to(rows.device)
    truth = one_hot(labels, settings.classes).float()
    guesses = (len(rows) - known) / settings.classes
    fraction = critical_fraction(known / settings.classes, guesses)
    tempering = RobustScaling.of_rows(rows)
    axes, points = principal_axes(tempering.in_place(rows), settings.components)
    weights = torch.ones(len(rows), device=device)
    weights[:known] = max(1, guesses / _GUESSES_IN_HEAD)
    moments = second_moments(points, weights)

    def response(cosines: torch.Tensor, neighbours: torch.Tensor) -> spins.Response:
        coupling = spins.couplings(cosines, neighbours)
        return spins.Response.below_critical(
            coupling, fraction, settings.operator, settings.backend, device
        )

    def refit(memberships: torch.Tensor) -> tuple[Discriminant, torch.Tensor]:
        memberships[:known] = truth
        members = memberships * weights[:, None]
        return Discriminant.fit(points, members, moments), members

    # The labels alone give the first field, on a graph that knows no classes yet.
    count = settings.neighbours
    cosines, candidates = spins.shortlist(half_whitened(points), _CANDIDATES_PER_NEIGHBOUR * count)
    field = points.new_zeros(len(rows), settings.classes)
    field[:known] = truth * (known / settings.classes / truth.sum(0))
    scores = _log(response(cosines[:, :count], candidates[:, :count])(field, _LABEL_TOLERANCE))
    balance = Balance.infer(points, labels, _first_head(points, scores, truth))
    memberships, _ = balance(_FIRST_SHARPNESS * scores, known)

    respond, magnetisation, rounds = None, None, 0
    while True:
        head, members = refit(memberships)
        whitened = head.whiten(points)
        if respond is None:  # the couplings follow the classes too: neighbours by the head's metric
            respond = response(*spins.nearest_of(head.directions(whitened), candidates, count))
        cosines = head.cosines(whitened, members)
        gain = MARGIN * min(1, (rounds + 1) / _COOLING_ROUNDS) / _typical_margin(cosines, known)
        field, head_bias = balance(gain * cosines, known)
        field[:known] = truth * max(1, guesses / _GUESSES_IN_FIELD)
        magnetisation = respond(field, _FIELD_TOLERANCE, magnetisation)
        previous = memberships
        memberships, bias = balance(_SHARPNESS * _log(magnetisation), known)
        moved = float(torch.dist(memberships[known:], previous[known:], 1))
        moved /= 2 * max(len(rows) - known, 1)
        rounds += 1
        if rounds >= _COOLING_ROUNDS and (moved <= _SETTLED or rounds == _MAX_ROUNDS):
            break
    return GroundState(
        tempering,
        axes,
        head,
        gain,
        head_bias,
        head.directions(whitened),
        magnetisation,
        bias / _SHARPNESS,
        respond.beta,
        balance.skewed,
        rounds,
    )


def critical_fraction(labels: float, guesses: float) -> float:
    """How near to critical to work, given the labelled and unlabelled rows a class.

    Near it, a label reaches far, which pays where labels are rare. And a class of one or two rows
    has only wrong neighbours.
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


def _first_head(points: torch.Tensor, scores: torch.Tensor, truth: torch.Tensor) -> Discriminant:
    """Unweighted and on nearly hard guesses, so that its spread is that of single rows."""
    members = (2 * _SHARPNESS * scores).log_softmax(1).clamp_(min=-30).exp_()
    members[: len(truth)] = truth
    return Discriminant.fit(points, members, second_moments(points, members.sum(1)))


def _log(magnetisation: torch.Tensor) -> torch.Tensor:
    """H^-1 has no negative entry, so only a solve's own error falls below the floor."""
    return magnetisation.clamp(min=TINY).log_()


def _on_host(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: v.cpu() if isinstance(v, torch.Tensor) else v for name, v in fields.items()}
