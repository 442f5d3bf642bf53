"""What `tune` chooses, and what it reports. The fixture `rates` stands in for the clock."""

import logging
import pickle

import numpy as np
import pytest

import tolva
from tests.passes.precision.networks import distance, dtypes, integer_nodes, named_model
from tests.support import random, run_oracle
from tests.tune.networks import (
    forms_of,
    images,
    normed_perceptron,
    perceptron,
    residual_network,
    rows,
    worst_error,
)
from tolva._tune import forms, timing
from tolva._tune.layers import Layer

SAMPLES, UNSEEN = rows(6), rows(20, first=6)


@pytest.mark.parametrize("fastest", ["int8", "bfloat16", "float16"])
def test_the_form_that_the_machine_runs_fastest_wins(rates, fastest):
    rates[fastest] = 10
    source = perceptron()
    tuned = tolva.tune(source, SAMPLES, max_error=0.05)
    assert set(forms_of(tuned).values()) == {fastest}
    assert {dtypes(tuned.model())[f"fc{i}"] for i in range(4)} == {fastest}
    assert tuned.improved and tuned.speedup == tuned.source_seconds / tuned.seconds > 5
    assert tuned.error == pytest.approx(worst_error(source, tuned.model(), SAMPLES), rel=1e-3)


@pytest.mark.parametrize(("batch", "tries"), [(1, True), (256, False)])
def test_narrow_weights_are_tried_for_speed_where_a_model_waits_for_them(rates, batch, tries):
    tuned = tolva.tune(perceptron(1), [{"x": random(batch, 128)}], max_error=0.05)
    assert any("int4 weights" in own.label for own in tuned.candidates) == tries
    assert tuned.precision == {"*": "int8"}


def test_attention_gets_no_form_of_weights():
    attention = Layer("Attention", ["scores"], ["scores"], ["scores"])
    offered = [
        form for form in (forms.INT8, *forms.NEAR_INT8, *forms.FOR_BANDWIDTH) if form.suits(attention, False)
    ]
    assert forms.INT8 in offered and not any(form.weights for form in offered)


def test_a_tighter_budget_is_slower_and_each_holds_on_unseen_input(rates):
    source = perceptron(6)
    results = [tolva.tune(source, SAMPLES, max_error=limit) for limit in (0.005, 0.012, 0.05)]
    assert 1 < results[0].speedup < results[1].speedup < results[2].speedup
    for tuned in results:
        assert 0 < worst_error(source, tuned.model(), UNSEEN) <= tuned.max_error


def test_only_the_sensitive_layer_stays_exact(rates):
    source = perceptron(8, offsets=[5])
    assert worst_error(source, tolva.Model(source, precision="int8"), SAMPLES) > 0.2
    tuned = tolva.tune(source, SAMPLES, max_error=0.05)
    assert [name for name, form in forms_of(tuned).items() if "int8" not in form] == ["fc5"]
    assert worst_error(source, tuned.model(), UNSEEN) <= 0.05
    by_rules = tolva.Model(source, precision=tuned.precision)
    assert integer_nodes(by_rules) == integer_nodes(tuned.model()) & set(dtypes(by_rules))


def test_smoothing_lets_a_layer_with_outliers_take_int8(rates):
    source = normed_perceptron()
    assert worst_error(source, tolva.Model(source, precision="int8"), SAMPLES) > 0.05
    tuned = tolva.tune(source, SAMPLES, max_error=0.02)
    assert forms_of(tuned)["fc"] == "int8, smoothed"
    assert worst_error(source, tuned.model(), UNSEEN) <= 0.02


def test_a_norm_that_has_other_readers_is_smoothed_by_a_step(rates):
    source = normed_perceptron(outputs=["bias", "norm"])
    tuned = tolva.tune(source, SAMPLES, max_error=0.02)
    assert forms_of(tuned)["fc"] == "int8 with a smoothing step"
    assert worst_error(source, tuned.model(), UNSEEN) <= 0.02


def test_a_smoothing_step_goes_into_its_product_beside_layers_in_16_bits(rates):
    source = normed_perceptron(outputs=["bias", "norm", "thin"])
    tuned = tolva.tune(source, SAMPLES, max_error=0.02)
    assert forms_of(tuned)["fc"] == "int8 with a smoothing step"
    assert forms_of(tuned)["thin"] == "bfloat16"
    (step,) = [step for step in tuned.model().plan if "fc" in step.nodes]
    assert "norm:0/smooth" in step.nodes


def test_convolutions_hand_each_other_bytes(rates):
    source = residual_network(loudness=30)
    tuned = tolva.tune(source, images(8), max_error=0.05)
    kinds = [step.type for step in tuned.model().plan]
    assert kinds.count("QuantizeLinear") == 1 and "DequantizeLinear" not in kinds
    assert tuned.precision == {"*": "int8"}
    assert all(form.startswith("calibrated int8") for form in forms_of(tuned).values())
    assert worst_error(source, tuned.model(), images(20, first=8)) <= 0.05


def test_a_held_back_sample_exposes_ranges_that_do_not_carry_over(rates):
    """Whichever sample is the loud one, it is either calibrated on or found to be cut off."""
    source = residual_network()
    for loud in range(3):
        samples = images(3)
        samples[loud] = {"x": samples[loud]["x"] * 50}
        tuned = tolva.tune(source, samples, max_error=0.05)
        assert not any("calibrated" in form for form in forms_of(tuned).values())
        assert tuned.improved and worst_error(source, tuned.model(), samples) <= 0.05


@pytest.mark.parametrize(("goal", "word"), [("speed", "faster"), ("size", "smaller")])
def test_when_nothing_fits_the_result_is_the_source_and_says_so(rates, goal, word):
    source = perceptron()
    tuned = tolva.tune(source, SAMPLES, max_error=0, goal=goal)
    assert (tuned.improved, tuned.speedup, tuned.error, tuned.precision) == (False, 1, 0, {})
    assert tuned.bytes == tuned.source_bytes
    assert f"nothing {word} fits within max_error=0" in str(tuned)
    assert worst_error(source, tuned.model(), UNSEEN) == 0


def test_forms_that_fit_but_are_slower_are_not_taken(rates):
    rates.update(int8=0.5, bfloat16=0.8)
    assert not tolva.tune(perceptron(), SAMPLES, max_error=0.5).improved


def test_a_plan_that_loses_the_final_race_is_not_taken(rates, monkeypatch):
    monkeypatch.setattr(timing, "race", lambda models, feeds: [1.0] + [1.2] * (len(models) - 1))
    tuned = tolva.tune(perceptron(), SAMPLES, max_error=0.5)
    assert (tuned.improved, tuned.speedup) == (False, 1)


def test_a_slow_spell_of_the_machine_misleads_nothing(rates, monkeypatch, caplog):
    steady = timing.profile

    def profile(*arguments):
        stage = [message for message in caplog.messages if message.startswith("tuning")][-1]
        return [(step, seconds * (4 if "int8" in stage else 1)) for step, seconds in steady(*arguments)]

    monkeypatch.setattr(timing, "profile", profile)
    with caplog.at_level(logging.INFO, "tolva"):
        tuned = tolva.tune(perceptron(), SAMPLES, max_error=0.05)
    assert set(forms_of(tuned).values()) == {"int8"}


def test_the_real_clock_gives_a_result_that_is_no_slower():
    tuned = tolva.tune(perceptron(2), SAMPLES, max_error=0.05)
    assert 0 < tuned.seconds <= tuned.source_seconds
    assert worst_error(perceptron(2), tuned.model(), UNSEEN) <= 0.05


def test_a_looser_budget_gives_a_smaller_file(rates, tmp_path):
    source = perceptron()
    shares = []
    for limit in (0.002, 0.03, 0.5):
        tuned = tolva.tune(source, SAMPLES, max_error=limit, goal="size")
        tuned.save(tmp_path / "small.tolva")
        assert (tmp_path / "small.tolva").stat().st_size == tuned.bytes
        assert worst_error(source, tolva.Model(tmp_path / "small.tolva"), UNSEEN) <= limit
        shares.append(tuned.bytes / source.ByteSize())
    assert 0.55 > shares[0] > 0.3 > shares[1] > 0.18 > shares[2]


@pytest.mark.parametrize("goal", ["speed", "size"])
def test_a_table_becomes_small_for_either_goal(rates, goal):
    feeds = [{"ids": np.random.default_rng(seed).integers(2000, size=64)} for seed in range(4)]
    constants = {"table": random(2000, 128), "w": random(128, 128)}
    steps = [("lookup", "Gather", ["table", "ids"]), ("fc", "MatMul", ["lookup", "w"])]
    source = named_model(steps, feeds[0], constants)
    tuned = tolva.tune(source, feeds, max_error=0.03, goal=goal)
    assert tuned.bytes < 0.3 * source.ByteSize()
    assert worst_error(source, tuned.model(), feeds) <= 0.03


def test_a_metric_replaces_the_error(rates):
    source = perceptron(offsets=[3], outputs=["act1", "act3"])

    def first_output(reference, outputs):
        return distance(outputs["act1:0"], reference[0])

    tuned = tolva.tune(source, SAMPLES, max_error=0.05, metric=first_output)
    assert set(forms_of(tuned).values()) == {"int8"}
    assert worst_error(source, tuned.model(), SAMPLES) > 0.05
    exact, model = tolva.Model(source), tuned.model()
    assert tuned.error == max(first_output(exact.run(feed), model.run(feed)) for feed in SAMPLES)


def test_a_metric_may_start_above_zero_and_work_in_place(rates):
    def ratio(reference, outputs):
        loss = 1 + distance(outputs[0], reference[0])
        reference[0][:] = outputs[0][:] = 7
        return loss

    tuned = tolva.tune(perceptron(), SAMPLES, max_error=1.05, metric=ratio)
    assert set(forms_of(tuned).values()) == {"int8"}
    assert tuned.error == pytest.approx(1 + worst_error(perceptron(), tuned.model(), SAMPLES))


@pytest.mark.parametrize(("loss", "words"), [(np.nan, "NaN or infinite"), (1, "less is better")])
def test_a_metric_that_even_the_source_fails_is_named_as_the_cause(rates, loss, words):
    tuned = tolva.tune(perceptron(1), SAMPLES, metric=lambda reference, outputs: loss)
    assert not tuned.improved and words in str(tuned)


def test_a_metric_may_start_at_minus_infinity(rates):
    def decibels(reference, outputs):
        with np.errstate(divide="ignore"):
            return 20 * np.log10(distance(outputs[0], reference[0]) / 0.05)

    tuned = tolva.tune(perceptron(), SAMPLES, max_error=0, metric=decibels)
    assert tuned.improved and 0 < worst_error(perceptron(), tuned.model(), SAMPLES) <= 0.05


def test_a_tolva_file_and_a_pickle_keep_the_whole_result(rates, tmp_path):
    tuned = tolva.tune(normed_perceptron(), SAMPLES, max_error=0.02)
    tuned.save(tmp_path / "fast.tolva")
    for model in (tolva.Model(tmp_path / "fast.tolva"), pickle.loads(pickle.dumps(tuned)).model()):
        assert "fc" in integer_nodes(model)
        assert np.array_equal(model(**UNSEEN[0]), tuned.model()(**UNSEEN[0]))


@pytest.mark.parametrize("goal", ["speed", "size"])
@pytest.mark.parametrize(("source", "feeds"), [(perceptron(), rows(9)), (residual_network(), images(9))])
def test_an_onnx_file_says_the_same_to_another_engine(rates, tmp_path, goal, source, feeds):
    import onnx

    tuned = tolva.tune(source, feeds[:8], max_error=0.06, goal=goal, onnx=True)
    tuned.save(tmp_path / "small.onnx")
    assert (tmp_path / "small.onnx").stat().st_size < 0.4 * source.ByteSize()
    saved = onnx.load(tmp_path / "small.onnx")
    onnx.checker.check_model(saved)
    assert distance(run_oracle(saved, feeds[8])[0], run_oracle(source, feeds[8])[0]) <= 0.06
    assert distance(tolva.Model(saved)(**feeds[8]), tuned.model()(**feeds[8])) < 1e-3


def test_what_onnx_cannot_say_is_refused_and_leaves_no_file(rates, tmp_path):
    rates["bfloat16"] = 10
    tuned = tolva.tune(perceptron(), SAMPLES, max_error=0.05)
    with pytest.raises(tolva.UnsupportedError, match=r"bfloat16.*onnx=True"):
        tuned.save(tmp_path / "fast.onnx")
    with pytest.raises(tolva.ConfigError, match=r"\.tolva or \.onnx"):
        tuned.save(tmp_path / "fast.bin")
    assert list(tmp_path.iterdir()) == []


def test_the_report_and_the_plot_show_what_was_measured(rates, caplog):
    from matplotlib.figure import Figure

    source = perceptron()
    source.graph.node[0].name = "<b>\x1b[2J"
    with caplog.at_level(logging.INFO, "tolva"):
        tuned = tolva.tune(source, SAMPLES, max_error=0.05)
    assert "tuning: measuring int8" in caplog.messages
    text, html = str(tuned), tuned._repr_html_()
    for expected in ("4 int8", f"{tuned.speedup:.2f} times", f"{tuned.error:.3g}", "3 of 6 samples", "KiB"):
        assert expected in text and expected in html
    assert "\x1b" not in text and "<b>" not in html
    ax = tuned.plot(Figure().subplots())
    points = {dots.get_label(): tuple(dots.get_offsets()[0]) for dots in ax.collections}
    assert points["the result"] == (tuned.error, tuned.speedup)
    assert points["the source"] == (0, 1)
    assert points["4 float16"][0] < points["4 bfloat16"][0] < points["4 int8"][0]


@pytest.mark.parametrize(
    ("samples", "options", "error", "message"),
    [
        ([], {}, tolva.InputError, "empty"),
        (SAMPLES[0], {}, tolva.InputError, "list of feeds"),
        ([{"y": SAMPLES[0]["x"]}], {}, tolva.InputError, "'y'"),
        ([{"x": SAMPLES[0]["x"] * np.nan}], {}, tolva.InputError, "NaN"),
        (SAMPLES, {"max_error": -1}, tolva.ConfigError, "max_error"),
        (SAMPLES, {"goal": "sped"}, tolva.ConfigError, "did you mean 'speed'"),
        (SAMPLES, {"metric": "top1"}, tolva.ConfigError, "function"),
        (SAMPLES, {"metric": lambda a, b: a[0] - b[0]}, tolva.ConfigError, "one number"),
        (SAMPLES, {"metric": lambda a, b: 1 / 0}, ZeroDivisionError, "zero"),
    ],
)
def test_a_mistake_gets_a_clear_error(samples, options, error, message):
    with pytest.raises(error, match=message):
        tolva.tune(perceptron(1), samples, **options)
