"""TOLVA_ISA and TOLVA_CPU_DISABLE switch the processor's features off."""

import json
import os
import subprocess
import sys

import pytest


def start(**variables):
    command = [sys.executable, "-c", "import json, tolva; print(json.dumps(tolva.build_info()))"]
    environment = os.environ | {"TOLVA_ISA": "", "TOLVA_CPU_DISABLE": ""} | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def build_info(**variables):
    return json.loads(start(**variables).stdout)


def test_a_feature_goes_with_those_that_depend_on_it():
    features = build_info()["features"]
    prefixes = {"avx2": "avx"}
    for feature in features:
        left = [other for other in features if not other.startswith(prefixes.get(feature, feature))]
        assert build_info(TOLVA_CPU_DISABLE=feature)["features"] == left


def test_without_features_the_portable_table_is_left():
    info = build_info(TOLVA_CPU_DISABLE=" avx2, neon,")
    assert (info["isa"], info["isas"], info["features"]) == ("portable", ["portable"], [])


def test_a_forced_table_drops_the_features_of_better_ones():
    whole = build_info()
    info = build_info(TOLVA_ISA="portable")
    assert (info["isa"], info["isas"], info["features"]) == ("portable", whole["isas"], [])


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"TOLVA_CPU_DISABLE": "avx2,vnni"}, "has 'vnni', but the features are avx2, avx_vnni,"),
        ({"TOLVA_CPU_DISABLE": "x" * 999}, "neon_dotprod"),
        ({"TOLVA_ISA": "avx2", "TOLVA_CPU_DISABLE": "avx2,neon"}, "this processor runs only portable"),
    ],
)
def test_an_unknown_name_is_refused(variables, message):
    assert message in start(**variables).stderr
