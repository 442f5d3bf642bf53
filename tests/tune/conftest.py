import pytest

from tolva._tune import timing


@pytest.fixture
def rates(monkeypatch):
    """Replaces the clock: a step takes its arithmetic over the rate of its type, which a test may set."""
    rates = {"float32": 1.0, "float16": 0.9, "bfloat16": 2.0, "int8": 3.0, "calibrated": 4.0}

    def cost(step, plan):
        if step.type == "If":  # A plan does not show the steps of a body.
            return plan.weight_bytes
        return step.flops / rates.get("calibrated" if "Quantized" in step.type else str(step.dtype), 1)

    def profile(model, feed, runs):
        model.run(feed)
        return [(step, 1e-9 * (1 + cost(step, model.plan))) for step in model.plan]

    def race(models, feeds):
        return [sum(seconds for _, seconds in profile(model, feeds[0], 1)) for model in models]

    monkeypatch.setattr(timing, "profile", profile)
    monkeypatch.setattr(timing, "race", race)
    return rates
