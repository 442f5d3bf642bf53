"""Numbers in strings have a decimal point, also in a program whose locale has a comma."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

import tolva
from tests.support import node_model, run_node

COMMA = """
LC_NUMERIC
decimal_point ","
thousands_sep ""
grouping -1
END LC_NUMERIC
"""


def cast_map(value, dtype, to):
    model, _ = node_model("CastMap", [np.float32(0)], cast_to=to, domain="ai.onnx.ml", opset=1)
    model.graph.input[0].type.CopyFrom(
        helper.make_map_type_proto(7, helper.make_tensor_type_proto(dtype, []))
    )
    return tolva.Model(model).run({"x0": {0: value}})[0].item()


def check_casts():
    assert run_node("Cast", [np.array(["1.5"], object)], to=TensorProto.FLOAT)[0].item() == 1.5
    assert run_node("Cast", [np.float32([1.5])], to=TensorProto.STRING)[0].item() == "1.5"
    assert cast_map("1.5", TensorProto.STRING, "TO_FLOAT") == 1.5
    assert cast_map(1.5, TensorProto.FLOAT, "TO_STRING") == "1.500000"


def test_casts_ignore_a_decimal_comma(tmp_path):
    (tmp_path / "definition").write_text(COMMA)
    # It warns of the categories that are left out, and then fails, having written the locale.
    subprocess.run(
        ["localedef", "-c", "-i", tmp_path / "definition", tmp_path / "comma"],
        capture_output=True,
        check=False,
    )
    code = (
        "import locale; locale.setlocale(locale.LC_NUMERIC, 'comma'); assert locale.str(1.5) == '1,5'\n"
        f"from {__name__} import check_casts; check_casts()"
    )
    environment = os.environ | {"LOCPATH": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], env=environment, check=True)
