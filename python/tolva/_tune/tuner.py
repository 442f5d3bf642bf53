"""The strategy of `tune`: which plans to try, and in what order.

Each form is surveyed, and the forms then take turns to lead, the cheapest first. If the leader's plan fits,
little more is to be gained. If not, probes find the layers to blame, and the search lets those fall back to
more exact forms.
"""

import dataclasses
import functools
import math
import time
from collections.abc import Iterable, Sequence

import numpy as np

from tolva._tune import forms
from tolva._tune.blame import Blame, Group
from tolva._tune.candidates import Base
from tolva._tune.forms import AS_IT_IS, Form, Plan
from tolva._tune.judge import Sample
from tolva._tune.layers import kinds_of
from tolva._tune.products import Array
from tolva._tune.search import Option, search
from tolva._tune.surveys import Finalist, Survey, Surveyor

# A survey is short, so times this close are left for the race to decide.
_TIMING_DOUBT = 1.15
# A form must save a layer this share of its cost, to be worth any error.
_LEAST_GAIN = 0.05
# What a layer's time grows by when it is not in the leader's form, and so needs conversions around it.
_BORDER = 1.2
# A model that does fewer operations for each byte of its weights waits for them.
_LEAST_FLOPS_PER_BYTE = 16
# Calibration gains only between convolutions, so these must have this share of the cost.
_LEAST_CONVOLVED = 0.15
_RESOLUTION = 0.01
_LATE_TRIALS = 4
# For each leader. A large model gets the least number of splits, and a small one the most.
_SPLITS = 6, 64
_PROBING_SECONDS = 12.0
# A group is split while its share of the squared error, times its share of the cost, is at least this.
_LEAST_STAKE = 0.002


class Tuner:
    """`run` fills `finalists`."""

    def __init__(self, plain: Base, surveyor: Surveyor) -> None:
        self._plain, self._shop, self._layers = plain, plain.shop, plain.shop.layers
        self._surveyor, self._exact = surveyor, surveyor.exact
        self._is_for_size = surveyor.is_for_size
        self._surveys: list[Survey] = []
        self._blames: dict[Survey, Blame] = {}
        self._hardest: Sequence[Sample] = ()
        self.finalists: list[Finalist] = []

    def run(self) -> None:
        self._survey(forms.FOR_SIZE if self._is_for_size else forms.FOR_SPEED)
        if not self._is_for_size and self._waits_for_weights():
            self._survey(forms.FOR_BANDWIDTH)
        leaders = [own for own in sorted(self._surveys, key=self._least_cost) if self._gains(own)]
        hopeful = (self._smooth(leader) for leader in leaders if self._may_win(leader))
        failed = [leader for leader in hopeful if not self._fits_whole(leader)]
        # The least error goes first, since what it finds may spare the others their search.
        for leader in sorted(failed, key=lambda survey: survey.distance):
            if self._may_win(leader):
                if leader.form == forms.INT8:
                    self._survey(forms.NEAR_INT8, leader.base)
                self._find_blame(leader)
                self._search(leader)

    def with_narrow_tables(self, finalist: Finalist) -> Finalist:
        """They save no time, so the search leaves them. But the rest of the budget may shrink them."""
        is_table = [layer.type == "Gather" for layer in self._layers]
        for form in forms.FOR_TABLES if any(is_table) and not self._is_for_size else ():
            plan = tuple(form if is_one else own for is_one, own in zip(is_table, finalist.plan, strict=True))
            if self._is_allowed(form) and self._surveyor.trial(finalist.base, plan).fits:
                return dataclasses.replace(finalist, plan=plan)
        return finalist

    # Surveys.

    def _is_allowed(self, form: Form) -> bool:
        return form.is_in_onnx or not self._shop.is_for_onnx

    def _is_worth_calibrating(self) -> bool:
        convolved = self._exact[[layer.type == "Conv" for layer in self._layers]].sum()
        is_wanted = self._shop.is_for_onnx or convolved > _LEAST_CONVOLVED * self._exact.sum()
        return bool(self._shop.feeds and is_wanted)

    def _survey(self, some: Iterable[Form], base: Base | None = None) -> None:
        for form in filter(self._is_allowed, some):
            if form.calibrated and not self._is_worth_calibrating():
                continue
            own = (self._plain.smoothed or self._plain.folded) if form.calibrated else base or self._plain
            self._surveys += filter(None, [self._surveyor.survey(own, form)])

    def _total(self, survey: Survey) -> float:
        return float(np.minimum(survey.costs, self._exact).sum())

    def _gains(self, survey: Survey) -> bool:
        return self._total(survey) < (1 - _LEAST_GAIN) * float(self._exact.sum())

    def _waits_for_weights(self) -> bool:
        weight_bytes = sum(layer.weight_bytes for layer in self._layers if layer.type != "Gather")
        return self._surveyor.flops < _LEAST_FLOPS_PER_BYTE * weight_bytes

    # What a leader can choose from.

    def _team(self, leader: Survey) -> list[Survey]:
        """The leader, and the more exact forms that its layers may fall back to.

        At most one has narrow activations, since a border between two such costs both conversions.
        """
        others = [own for own in self._surveys if own.distance < leader.distance and not own.form.calibrated]
        halves = sorted((own for own in others if own.form.has_16_bit_activations), key=self._total)
        spare = halves if leader.form.has_narrow_activations else halves[1:]
        return [leader, *(own for own in others if own not in spare)]

    def _costs(self, leader: Survey) -> tuple[Array, dict[Survey, Array]]:
        """Each layer's under this leader: as it is, and in each form of the team that is worth its error."""

        def border(survey: Survey | None) -> Array:
            converts = leader.form.has_narrow_activations & (leader.costs < math.inf)
            converts |= survey is not None and survey.form.has_narrow_activations
            return np.where(converts & (survey is not leader) & (not self._is_for_size), _BORDER, 1)

        exact = self._exact * border(None)
        costs = {survey: survey.costs * border(survey) for survey in self._team(leader)}
        limit = (1 - _LEAST_GAIN) * exact
        return exact, {survey: np.where(own < limit, own, math.inf) for survey, own in costs.items()}

    def _cheapest(self, leader: Survey) -> Plan:
        exact, costs = self._costs(leader)
        choices = [AS_IT_IS, *(survey.form for survey in costs)]
        return tuple(choices[index] for index in np.argmin([exact, *costs.values()], axis=0))

    def _least_cost(self, leader: Survey) -> float:
        exact, costs = self._costs(leader)
        return float(np.min([exact, *costs.values()], axis=0).sum())

    @property
    def _to_beat(self) -> float:
        doubt = 1 if self._is_for_size else _TIMING_DOUBT
        return float(min([self._exact.sum(), *(doubt * finalist.cost for finalist in self.finalists)]))

    def _may_win(self, leader: Survey) -> bool:
        return self._least_cost(leader) < self._to_beat

    # Trying a leader's cheapest plan.

    def _admit(self, base: Base, plan: Plan) -> bool:
        """Whether the plan fits. It is then a finalist."""
        if not self._surveyor.trial(base, plan).fits:
            return False
        if set(plan) != {AS_IT_IS} and all((own.base, own.plan) != (base, plan) for own in self.finalists):
            self.finalists.append(self._surveyor.finalist(base, plan))
        return True

    def _fits_whole(self, leader: Survey) -> bool:
        plan = self._cheapest(leader)
        if not self._admit(leader.base, plan):
            return False
        if not self._is_for_size:  # Noise may have picked the layers that differ.
            pairs = zip(leader.plan, plan, strict=True)
            self._admit(leader.base, tuple(other if own == AS_IT_IS else own for own, other in pairs))
        return True

    def _smooth(self, survey: Survey) -> Survey:
        """Moves it to the smoothed graph, which costs no more, if its error is less there."""
        can_gain = survey.form.is_integer and self._shop.feeds and survey.base is self._plain
        if not can_gain or (base := self._plain.smoothed) is None:
            return survey
        self._shop.stages.begin(f"measuring {survey.form}, smoothed")
        if (distance := self._surveyor.distance(base, survey.plan)) >= survey.distance:
            return survey
        place = self._surveys.index(survey)
        self._surveys[place] = dataclasses.replace(survey, base=base, distance=distance)
        return self._surveys[place]

    # Searching among a leader's plans.

    def _blame(self, survey: Survey) -> Blame:
        def probe(chosen: tuple[int, ...]) -> float:
            plan = tuple(survey.form if index in chosen else AS_IT_IS for index in range(len(self._layers)))
            return self._surveyor.distance(survey.base, plan, self._hardest)

        if survey not in self._blames:
            kinds = enumerate(kinds_of(self._layers))
            self._blames[survey] = Blame(
                {at: kind for at, kind in kinds if survey.costs[at] < math.inf}, probe
            )
        return self._blames[survey]

    def _find_blame(self, leader: Survey) -> None:
        """Splits the groups on which most depends: those with much of the error, and much to gain."""
        judge = self._surveyor.judge
        if not self._hardest:
            with self._surveyor.build(leader.base, leader.plan) as model:
                self._hardest = judge.hardest(model, len(self._surveyor.probes))
        exact, costs = self._costs(leader)
        gains = {}
        for survey, own in costs.items():
            fallback = np.min(
                [exact, *(costs[other] for other in costs if other.distance < survey.distance)], 0
            )
            gains[survey] = np.maximum(fallback - own, 0)
        team = [survey for survey in costs if survey is leader or gains[survey].any()]
        room = judge.likely_distance(leader.distance, self._surveyor.trial(leader.base, leader.plan)) ** 2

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
        exact, costs = self._costs(leader)
        options = [[Option(AS_IT_IS, float(cost), 0.0)] for cost in exact]
        for survey in (own for own in costs if own in self._blames):
            for layer, square in self._blames[survey].squares():
                options[layer].append(Option(survey.form, float(costs[survey][layer]), square))
        found = search(
            options,
            functools.partial(self._surveyor.trial, leader.base),
            self._surveyor.judge.max_error,
            late_trials=_LATE_TRIALS,
            to_beat=self._to_beat,
            resolution=_RESOLUTION,
        )
        if found:
            self._admit(leader.base, found[0])
