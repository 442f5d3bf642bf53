"""The benchmarks count only right answers, and only models that keep the budget."""

import json
import math
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from benchmarks.harness import report
from benchmarks.harness.judge import verdict
from benchmarks.harness.measure import Entry, Settings, race
from benchmarks.harness.reference import reference_for
from benchmarks.models.cases import Case
from benchmarks.models.tasks import SENTENCES, choice_agreement
from benchmarks.suites import decoding, tuned
from tests.support import parse_model, random

SCORES = np.float32([[[3, 4]], [[4, 3]], [[0, 5]]])  # Three feeds' outputs, each of length 5.


def test_a_verdict_has_the_worst_feeds_error_and_the_tasks_measure():
    def lent():
        memory = np.empty((1, 2), np.float32)
        for scores in ([3, 4], [4, 5], [0, 5.5]):
            memory[:] = scores
            yield [memory]

    found = verdict(lent(), [SCORES], choice_agreement)
    assert found == pytest.approx({"error": 0.4, "median_error": 0.1, "agreement": 2 / 3})


@pytest.mark.parametrize(("factor", "error"), [(1.5, 0.5), (math.nan, math.inf)])
def test_a_verdict_stops_at_the_first_feed_above_its_limit(factor, error):
    results = iter([[SCORES[0]], [factor * SCORES[1]], [SCORES[2]]])
    assert verdict(results, [SCORES], choice_agreement, 0.05) == {"error": pytest.approx(error)}
    assert len(list(results)) == 1


def test_similarities_agree_after_a_rotation_but_not_after_a_shuffle():
    states = random(6, 4, 3, 16)
    rotation = np.linalg.qr(random(16, 16))[0]
    assert SENTENCES.of(states @ rotation, states) == pytest.approx(1)
    assert SENTENCES.of(np.roll(states, 1, 0), states) < 0.3


def test_a_race_times_no_entry_that_is_wrong_or_does_not_load(tmp_path, monkeypatch):
    monkeypatch.setenv("TOLVA_CACHE", str(tmp_path))
    feed = {"x": random(4, 8)}
    case = Case("abs", "Abs", lambda path: onnx.save(parse_model("y = Abs(x)", feed), path), lambda _: feed)
    onnx.save(parse_model("y = Neg(x)", feed), tmp_path / "neg.onnx")
    files = {"right": case.model(), "wrong": tmp_path / "neg.onnx", "absent": tmp_path / "absent.onnx"}
    entries = {name: Entry("tolva", file) for name, file in files.items()}
    results = race(case, reference_for(case), entries, Settings(threads=1, rounds=2, seconds=0.001))
    assert len(results["right"]["round_seconds"]) == 2
    assert results["wrong"]["failure"].startswith("wrong: relative error")
    assert "absent.onnx" in results["absent"]["failure"]
    assert [name for name, result in results.items() if "seconds" in result] == ["right"]


def engines(ours: dict) -> dict:
    return {
        tuned.PLAIN: {"seconds": 8, "error": 1e-6},
        "ONNX Runtime": {"seconds": 12, "error": 1e-6},
        "OpenVINO": {"seconds": 10, "error": 1e-6},
        "OpenVINO, default": {"seconds": 6, "error": 0.01, "agreement": 1.0},
        "ONNX Runtime, dynamic": {"seconds": 1, "error": 0.051},
        "OpenVINO, static": {"failure": "ended by signal 11"},
        tuned.TUNED: ours,
    }


def test_the_best_peer_is_the_fastest_within_the_budget():
    assert tuned.standing(engines({"seconds": 2, "error": 0.05})) == {
        "counted": tuned.TUNED,
        "best_peers": {"versus_float32": "OpenVINO", "versus_any": "OpenVINO, default"},
        "versus_float32": 5,
        "versus_any": 3,
    }


@pytest.mark.parametrize("ours", [{"seconds": 2, "error": 0.051}, {"failure": "ended by signal 11"}])
def test_a_tuned_model_that_breaks_the_budget_counts_as_float32(ours):
    found = tuned.standing(engines(ours))
    assert (found["counted"], found["versus_float32"], found["versus_any"]) == (tuned.PLAIN, 1.25, 0.75)


def test_a_case_that_is_measured_again_joins_the_others(tmp_path):
    def measured(name, ours):
        about = {"processor": "Z80", "isa": "portable", "threads": 2, "measured": "2026-01-01 12:00"}
        sizes = {"source_bytes": 4e6, "tuned_bytes": 1e6, "tuning": {"seconds": 9}}
        row = about | sizes | {"title": name, "measure": "top-1 agreement", "engines": engines(ours)}
        report.write_json(tmp_path / f"{name}.json", row)

    measured("resnet50", {"seconds": 2, "error": 0.02})
    measured("vit_base", {"seconds": 2, "error": 0.06})
    tables = tuned.publish(tmp_path)
    assert "vit_base counts in float32: it is over the budget" in tables
    assert "resnet50, OpenVINO, static: ended by signal 11" in tables
    measured("vit_base", {"seconds": 0.5, "error": 0.04})
    assert "against the best float32 peer: 10.00 (2 of 2 cases)" in tuned.publish(tmp_path)
    means = json.loads((tmp_path / "results.json").read_text())["geometric_means"]
    assert means["versus_any"]["mean"] == pytest.approx(6)
    chart = (tmp_path / "results.svg").read_text("utf-8")
    assert ElementTree.fromstring(chart).tag.endswith("svg")
    assert "CHANGE OF PRECISION" in chart and "20.00x, 500 ms, error 0.040" in chart


def test_decoding_is_compared_with_the_best_peer_of_each_measure():
    def rounds(*times):
        return [{"seconds": time, "peak_bytes": 100 * time} for time in times]

    config = {"hidden_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
    raced = {
        "tolva": {
            "after128": rounds(3, 2),
            "prompt": rounds(4),
            "start": rounds(2),
            "bytes_without_cache": 952,
        },
        "llama.cpp": {"after128": rounds(5, 6), "prompt": rounds(8), "start": rounds(1)},
        "llama.cpp:no-flash": {"after128": rounds(5.2), "prompt": rounds(6)},
        "genai": {"after128": rounds(1), "failure": "ended by signal 11"},
    }
    rows = decoding.summarise(raced, config, read_bytes=2000)
    assert rows["tolva"]["ratios"] == {"after128": 2.5, "prompt": 1.5, "start": 0.5, "memory": 0.5}
    assert rows["tolva"]["share_of_memory_speed"] == {"after128": (952 + 128 * 16) / 2 / 2000}
    assert decoding.outpaced_settings(rows) == {("llama.cpp", "prompt")}
    table = decoding.text(
        "smollm2", {"weights": {"int4": rows}, "float32_perplexity": 20, "read_bytes": 2000}
    )
    assert "75%" in table and "int4 genai fails: ended by signal 11" in table


def test_losses_of_another_text_or_without_a_value_fail_the_check_of_decoding():
    reference, other = random(2, 64).tolist()
    assert decoding.loss_error(reference[:32], reference) == 0
    for losses in (other, [math.nan] * 32):
        assert not decoding.loss_error(losses, reference) <= decoding.TOLERANCES["seeded-1b"]["int4"]
