"""The strategy of `tune`: which plans to try, and in what order.

A survey puts the whole model in one form, which gives every layer's cost in that form from one build. The
forms then take turns to lead, the cheapest first. If the leader's plan fits, little more is to be gained. If
not, probes find the layers to blame, and the search lets those fall back to more exact forms.
"""

import functools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tolva._base.errors import (
    ConfigError,
    DeviceError,
    InputError,
    ModelError,
    RunError,
    ShapeError,
    UnsupportedError,
)
from tolva._runtime.model import Model
from tolva._tune import forms, timing
from tolva._tune.blame import Blame, Group
from tolva._tune.candidates import Base
from tolva._tune.forms import AS_IT_IS, Form, Plan
from tolva._tune.judge import Judge, Sample, Verdict, worst_distance
from tolva._tune.layers import kernels_of, kinds_of, share_time
from tolva._tune.products import Array
from tolva._tune.search import Option, search
from tolva._tune.tuned import Candidate

# What a form may do to a model that it does not suit.
_REFUSALS = (ConfigError, DeviceError, InputError, ModelError, RunError, ShapeError, UnsupportedError)

# Surveys are made at different moments, so times this close are left for the race to decide.
_TIMING_DOUBT = 1.15
# A form must save a layer this share of its cost, to be worth any error.
_LEAST_GAIN = 0.05
# What a layer's time grows by when it is not in the leader's form, and so needs conversions around it.
_BORDER = 1.2
# Narrow weights alone gain this much only in a model that waits for its weights.
_BANDWIDTH_GAIN = 1.15
_RESOLUTION = 0.01
_LATE_TRIALS = 4
# For each leader. A large model gets the least number of splits, and a small one the most.
_SPLITS = 6, 64
_PROBING_SECONDS = 12.0
# A group is split while its share of the squared error, times its share of the cost, is at least this.
_LEAST_STAKE = 0.002


@dataclass(eq=False)
class Survey:
    """The whole model in one form. `costs` has each layer's, or infinity where the form does not apply."""

    base: Base
    form: Form
    costs: Array
    distance: float
    blame: Blame | None = None
    is_too_coarse: bool = field(default=False, init=False)

    @property
    def plan(self) -> Plan:
        return tuple(self.form if cost < math.inf else AS_IT_IS for cost in self.costs)


@dataclass(frozen=True, eq=False)
class Finalist:
    """A plan that fits, with each layer's time."""

    base: Base
    plan: Plan
    cost: float
    seconds: Array


class Tuner:
    """`probes` are the samples that layers are ranked on, and `timed` is the feed that they are timed on."""

    def __init__(
        self, plain: Base, judge: Judge, probes: Sequence[Sample], timed: object, goal: str, source_bytes: int
    ) -> None:
        self._plain, self._shop = plain, plain.shop
        self._layers = plain.shop.layers
        self._judge, self._probes, self._timed = judge, probes, timed
        self._is_for_size = goal == "size"
        self._verdicts: dict[tuple[Base, Plan], Verdict] = {}
        self._surveys: list[Survey] = []
        self.finalists: list[Finalist] = []
        self.candidates: list[Candidate] = []
        with self._build(plain, (AS_IT_IS,) * len(self._layers)) as model:
            steps = timing.time_steps(model, timed)
        self.seconds = share_time(self._layers, steps, np.ones(len(self._layers)))
        self._kernels = kernels_of(self._layers, (step for step, _ in steps))
        self._source_bytes = source_bytes
        self._exact = self._layer_bytes() if self._is_for_size else self.seconds

    def run(self) -> None:
        for form in self._forms():
            self._survey(self._plain.folded if form.calibrated else self._plain, form)
        for leader in sorted(self._surveys, key=self._least_cost):
            if self._may_win(leader, 1 if self._is_for_size else _TIMING_DOUBT):
                self._try_whole(leader)
        # The least error goes first, since what it finds may spare the others their search.
        for leader in sorted(self._surveys, key=lambda survey: survey.distance):
            if leader.is_too_coarse and self._may_win(leader, 1 - _LEAST_GAIN):
                self._find_blame(leader)
                self._search(leader)

    # Measuring.

    def _build(self, base: Base, plan: Plan) -> Model:
        return base.recipe(plan).model(self._shop.context)

    def _distance(self, base: Base, plan: Plan) -> float:
        try:
            with self._build(base, plan) as model:
                return worst_distance(model, self._probes)
        except _REFUSALS:
            return math.inf

    def _trial(self, base: Base, plan: Plan) -> Verdict:
        if (base, plan) not in self._verdicts:
            self._shop.stages.begin(f"trying {forms.summary(plan)}")
            try:
                model = self._build(base, plan)
            except _REFUSALS:
                return Verdict(math.inf, math.inf, False)
            with model:
                self._verdicts[base, plan] = self._judge.verdict(model)
        return self._verdicts[base, plan]

    def _layer_bytes(self) -> Array:
        """They add up to the file's size, also where it stores the weights more narrowly than their type."""
        sizes = np.array([layer.weight_bytes for layer in self._layers], float)
        sizes *= min(1, self._source_bytes / max(sizes.sum(), 1))
        return sizes + (self._source_bytes - sizes.sum()) / len(sizes)

    def _bytes_in(self, form: Form, applies: Array, file_bytes: int) -> Array:
        """What the whole file has lost, shared out by what each layer should have."""
        hoped = np.array([layer.weight_bytes - layer.weight_count * form.bits / 8 for layer in self._layers])
        hoped = np.maximum(hoped, 0) * applies
        return np.asarray(self._exact - hoped * (self._source_bytes - file_bytes) / max(hoped.sum(), 1))

    def _record(self, base: Base, plan: Plan, error: float, seconds: Array, file_bytes: int | None) -> None:
        label = ", ".join(filter(None, (forms.summary(plan), base.label)))
        self.candidates.append(Candidate(label, error, float(self.seconds.sum() / seconds.sum()), file_bytes))

    # Surveys.

    def _forms(self) -> Iterator[Form]:
        def allowed(some: Sequence[Form]) -> Iterator[Form]:
            for form in some:
                if (form.is_in_onnx or not self._shop.is_for_onnx) and (
                    not form.calibrated or self._plain.can_calibrate
                ):
                    yield form

        yield from allowed(forms.FOR_SIZE if self._is_for_size else forms.FOR_SPEED)
        narrow = (
            np.minimum(own.costs, self._exact) for own in self._surveys if own.form == forms.INT8_WEIGHTS
        )
        if not self._is_for_size and any(own.sum() * _BANDWIDTH_GAIN < self._exact.sum() for own in narrow):
            yield from allowed(forms.FOR_BANDWIDTH)

    def _survey(self, base: Base, form: Form) -> Survey | None:
        self._shop.stages.begin(f"measuring {form}")
        # A lookup reads a few rows, so a narrow table has an error and saves no time.
        offered = np.array([self._is_for_size or layer.type != "Gather" for layer in self._layers])
        plan = tuple(form if is_offered else AS_IT_IS for is_offered in offered)
        try:
            recipe = base.recipe(plan)
            model = recipe.model(self._shop.context)
            steps = timing.time_steps(model, self._timed)
        except _REFUSALS:
            return None
        with model:
            distance, error = worst_distance(model, self._probes), self._judge.error(model, self._probes)
        kernels = kernels_of(self._layers, (step for step, _ in steps))
        applies = offered & [own != exact for own, exact in zip(kernels, self._kernels, strict=True)]
        if not applies.any():
            return None
        costs = seconds = share_time(self._layers, steps, self.seconds)
        file_bytes = None
        if self._is_for_size:
            file_bytes = len(recipe.saved())
            costs = self._bytes_in(form, applies, file_bytes)
        self._record(base, plan, error, seconds, file_bytes)
        self._surveys.append(Survey(base, form, np.where(applies, costs, math.inf), distance))
        return self._surveys[-1]

    def _blame(self, survey: Survey) -> Blame:
        def probe(chosen: tuple[int, ...]) -> float:
            plan = tuple(survey.form if index in chosen else AS_IT_IS for index in range(len(self._layers)))
            return self._distance(survey.base, plan)

        if survey.blame is None:
            kinds = {
                index: own
                for index, own in enumerate(kinds_of(self._layers))
                if survey.costs[index] < math.inf
            }
            survey.blame = Blame(kinds, survey.distance, probe)
        return survey.blame

    # Leading.

    def _team(self, leader: Survey) -> list[Survey]:
        """The leader, and the more exact forms that its layers may fall back to."""
        others = {
            own.form: own
            for own in reversed(self._surveys)
            if own.distance < leader.distance and own.form != leader.form and not own.form.calibrated
        }.values()
        halves = [own for own in others if own.form.has_16_bit_activations]
        halves.sort(key=lambda own: np.minimum(own.costs, self._exact).sum())
        spare = halves if leader.form.has_16_bit_activations else halves[1:]
        return [leader, *(own for own in others if own not in spare)]

    def _options(self, leader: Survey) -> list[list[Option[Form]]]:
        has_borders = leader.form.has_narrow_activations and not self._is_for_size
        border = np.where(has_borders & (leader.costs < math.inf), _BORDER, 1)
        options = [[Option(AS_IT_IS, float(cost), 0.0)] for cost in self._exact * border]
        for survey in self._team(leader):
            converts = survey.form.has_narrow_activations and not self._is_for_size
            costs = survey.costs if survey is leader else survey.costs * (_BORDER if converts else border)
            for layer, square in self._blame(survey).squares():
                if costs[layer] < (1 - _LEAST_GAIN) * options[layer][0].cost:
                    options[layer].append(Option(survey.form, float(costs[layer]), square))
        return options

    def _cheapest(self, leader: Survey) -> list[Option[Form]]:
        return [min(own, key=lambda option: option.cost) for own in self._options(leader)]

    def _least_cost(self, leader: Survey) -> float:
        return sum(option.cost for option in self._cheapest(leader))

    @property
    def _to_beat(self) -> float:
        return min([self._exact.sum(), *(finalist.cost for finalist in self.finalists)])

    def _may_win(self, leader: Survey, doubt: float) -> bool:
        return self._least_cost(leader) < doubt * self._to_beat

    def _admit(self, base: Base, plan: Plan) -> bool:
        """Whether the plan fits. It is then a finalist."""
        verdict = self._trial(base, plan)
        is_new = all((own.base, own.plan) != (base, plan) for own in self.finalists)
        if verdict.fits and is_new and set(plan) != {AS_IT_IS}:
            recipe = base.recipe(plan)
            with recipe.model(self._shop.context) as model:
                seconds = share_time(self._layers, timing.time_steps(model, self._timed), self.seconds)
            file_bytes = len(recipe.saved()) if self._is_for_size else None
            self._record(base, plan, verdict.error, seconds, file_bytes)
            self.finalists.append(Finalist(base, plan, file_bytes or float(seconds.sum()), seconds))
        return verdict.fits

    def _try_whole(self, leader: Survey) -> None:
        """The leader's cheapest plan: as it is, which is the simplest to explain, and then smoothed."""
        plan = tuple(option.choice for option in self._cheapest(leader))
        if self._admit(leader.base, plan) or (self._smooth(leader) and self._admit(leader.base, plan)):
            if not self._is_for_size:  # Noise may have picked the layers that differ.
                self._admit(
                    leader.base,
                    tuple(
                        own if own != AS_IT_IS else other
                        for own, other in zip(leader.plan, plan, strict=True)
                    ),
                )
            return
        leader.is_too_coarse = True
        if leader.form == forms.INT8 and not self._is_for_size and self._shop.feeds:
            stepped = self._plain.smoothed_in_steps
            if stepped not in (None, leader.base) and (survey := self._survey(stepped, leader.form)):
                self._try_whole(survey)

    def _smooth(self, survey: Survey) -> bool:
        """Moves a survey to the smoothed graph, which costs the same, if its error is less there."""
        smoothed = self._plain.smoothed if survey.form.is_integer and self._shop.feeds else None
        if smoothed is None or survey.base.label:
            return False
        self._shop.stages.begin(f"measuring {survey.form}, smoothed")
        distance = self._distance(smoothed, survey.plan)
        if distance >= survey.distance:
            return False
        survey.base, survey.distance, survey.blame = smoothed, distance, None
        return True

    def _find_blame(self, leader: Survey) -> None:
        """Splits the groups on which most depends: those with much of the error, and much to gain."""
        team = self._team(leader)
        room = self._judge.likely_distance(leader.distance, self._trial(leader.base, leader.plan)) ** 2
        gains = {}
        for survey in team:
            fallbacks = [own.costs for own in team if own.distance < survey.distance]
            gains[survey] = np.maximum(np.min([self._exact, *fallbacks], axis=0) - survey.costs, 0)

        def stake(pair: tuple[Survey, Group]) -> float:
            survey, group = pair
            gain = gains[survey][list(group.layers)].sum() if len(group.layers) > 1 else 0
            return float(min(group.square, room) * gain)

        least, most = _SPLITS
        end = time.monotonic() + _PROBING_SECONDS
        floor = _LEAST_STAKE * room * self._least_cost(leader)
        for count in range(most):
            pair = max(((own, group) for own in team for group in self._blame(own).groups), key=stake)
            if stake(pair) <= floor or (count >= least and time.monotonic() > end):
                return
            self._shop.stages.begin(f"finding the layers that {pair[0].form} harms, step {count + 1}")
            self._blame(pair[0]).split(pair[1])

    def _search(self, leader: Survey) -> None:
        found = search(
            self._options(leader),
            functools.partial(self._trial, leader.base),
            self._judge.max_error,
            late_trials=_LATE_TRIALS,
            to_beat=self._to_beat,
            resolution=_RESOLUTION,
        )
        if found:
            self._admit(leader.base, found[0])
