"""Measuring plans: what each layer costs in each form, and what error a plan has.

A survey puts the whole model in one form, which gives every layer's cost in that form from one build.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tolva._base.errors import DeviceError, InputError, ModelError, RunError, ShapeError, UnsupportedError
from tolva._runtime.model import Model
from tolva._tune import forms
from tolva._tune.candidates import Base
from tolva._tune.forms import AS_IT_IS, Form, Plan
from tolva._tune.judge import Judge, Sample, Verdict, mean_distance
from tolva._tune.layers import kernels_of, share_time
from tolva._tune.products import Array
from tolva._tune.timing import Yardstick
from tolva._tune.tuned import Candidate

# What a form may do to a model that it does not suit.
_REFUSALS = (DeviceError, InputError, ModelError, RunError, ShapeError, UnsupportedError)


@dataclass(frozen=True, eq=False)
class Survey:
    """`costs` has each layer's, or infinity where the form does not apply. `distance` is on the probes."""

    base: Base
    form: Form
    costs: Array
    distance: float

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


class Surveyor:
    """A cost is in seconds, or in bytes if `source_bytes` is given. `exact` has those of the source's layers.

    Forms are compared on the few `probes`. The `yardstick` is the model of `plain` as it is.
    """

    def __init__(
        self,
        plain: Base,
        judge: Judge,
        probes: Sequence[Sample],
        yardstick: Yardstick,
        source_bytes: int | None,
    ) -> None:
        self.judge, self.probes = judge, probes
        self.is_for_size = source_bytes is not None
        self.candidates: dict[tuple[Base, Plan], Candidate] = {}
        self._shop, self._layers, self._yardstick = plain.shop, plain.shop.layers, yardstick
        self._verdicts: dict[tuple[Base, Plan], Verdict] = {}
        steps = yardstick.steps
        self.flops = sum(step.flops for step, _ in steps)
        self._kernels = kernels_of(self._layers, (step for step, _ in steps))
        self.seconds = share_time(
            self._layers, steps, np.array([own.weight_count + 1.0 for own in self._layers])
        )
        self.exact = self.seconds if source_bytes is None else self._share_bytes(source_bytes)

    def build(self, base: Base, plan: Plan) -> Model:
        return base.recipe(plan).model(self._shop.context)

    def distance(self, base: Base, plan: Plan, samples: Sequence[Sample] = ()) -> float:
        try:
            model = self.build(base, plan)
        except _REFUSALS:
            return math.inf
        with model:
            return mean_distance(model, samples or self.probes)

    def trial(self, base: Base, plan: Plan) -> Verdict:
        if (base, plan) not in self._verdicts:
            self._shop.stages.begin(f"trying {forms.summary(plan)}")
            try:
                model = self.build(base, plan)
            except _REFUSALS:
                return Verdict(math.inf, math.inf, False)
            with model:
                self._verdicts[base, plan] = self.judge.verdict(model)
        return self._verdicts[base, plan]

    def survey(self, base: Base, form: Form) -> Survey | None:
        """None if the form changes no layer."""
        self._shop.stages.begin(f"measuring {form}")
        offered = np.array(
            [form.suits(own, self.is_for_size) and base.offers(form, own) for own in self._layers], bool
        )
        if not offered.any():
            return None
        plan = tuple(form if is_offered else AS_IT_IS for is_offered in offered)
        try:
            recipe = base.recipe(plan)
            if self._shop.is_for_onnx and form.weights:
                recipe.check_onnx()
            model = recipe.model(self._shop.context)
            steps = self._yardstick.time(model)
        except _REFUSALS:
            return None
        with model:
            distance, error = mean_distance(model, self.probes), self.judge.error(model, self.probes)
        costs = seconds = share_time(self._layers, steps, self.seconds)
        file_bytes = len(recipe.saved()) if self.is_for_size else None
        if file_bytes is not None:
            costs = self._bytes_in(form, offered, file_bytes)
            applies = costs < self.exact
        else:
            kernels = kernels_of(self._layers, (step for step, _ in steps))
            changes = np.array([own != exact for own, exact in zip(kernels, self._kernels, strict=True)])
            applies = offered & (changes | [layer.outer is not None for layer in self._layers])
        if not applies.any():
            return None
        survey = Survey(base, form, np.where(applies, costs, math.inf), distance)
        self._record(base, survey.plan, error, seconds, file_bytes)
        return survey

    def finalist(self, base: Base, plan: Plan) -> Finalist:
        """Measures what a plan that has passed its trial really costs."""
        recipe = base.recipe(plan)
        with recipe.model(self._shop.context) as model:
            seconds = share_time(self._layers, self._yardstick.time(model), self.seconds)
        file_bytes = len(recipe.saved()) if self.is_for_size else None
        self._record(base, plan, self.trial(base, plan).error, seconds, file_bytes)
        return Finalist(base, plan, file_bytes or float(seconds.sum()), seconds)

    def _share_bytes(self, file_bytes: int) -> Array:
        """They add up to the file's size, also where it stores the weights more narrowly than their type."""
        sizes = np.array([layer.weight_bytes for layer in self._layers], float)
        sizes *= min(1, file_bytes / max(sizes.sum(), 1))
        return np.asarray(sizes + (file_bytes - sizes.sum()) / max(len(sizes), 1))

    def _bytes_in(self, form: Form, offered: Array, file_bytes: int) -> Array:
        """What the whole file has lost, shared out by what each layer should have."""
        hoped = np.array([layer.weight_bytes - layer.weight_count * form.bits / 8 for layer in self._layers])
        hoped = np.maximum(hoped, 0) * offered
        return np.asarray(self.exact - hoped * (self.exact.sum() - file_bytes) / max(hoped.sum(), 1))

    def _record(self, base: Base, plan: Plan, error: float, seconds: Array, file_bytes: int | None) -> None:
        label = forms.summary(plan) + (", smoothed" if base.products else "")
        speedup = float(self.seconds.sum() / seconds.sum())
        self.candidates[base, plan] = Candidate(label, error, speedup, file_bytes)
