import numpy as np
import onnx
import onnxruntime

import tolva
from tolva import demo


def test_the_embedded_model_reads_its_digits(capsys):
    assert demo.main([]) == 0
    printed = capsys.readouterr().out
    assert "10 of 10 handwritten digits" in printed
    assert "Conv" in printed


def test_the_embedded_model_is_small_and_matches_onnxruntime():
    path = demo._DATA / "digits.onnx"
    assert path.stat().st_size < 200_000
    feed = {"image": np.load(demo._DATA / "digits.npz")["images"]}
    (expected,) = onnxruntime.InferenceSession(path).run(None, feed)
    np.testing.assert_allclose(tolva.Model(path).run(feed)[0], expected, rtol=1e-4)


def test_any_model_runs_with_its_free_sizes_guessed(tmp_path, capsys):
    text = """<ir_version: 8, opset_import: ["" : 17]>
        join (float[n, past_length, 4] past, float[n, length, 4] new, int64[2] rows) => (float[n, 2, 4] y) {
            all = Concat <axis = 1> (past, new)
            y = Gather <axis = 1> (all, rows)
        }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "join.onnx")
    assert demo.main([str(tmp_path / "join.onnx")]) == 0
    printed = capsys.readouterr().out
    assert "input 'past': float32 (1, 0, 4)" in printed
    assert "output 'y': float32 (1, 2, 4)" in printed


def test_a_missing_or_damaged_file_is_a_message(tmp_path, capsys):
    (tmp_path / "damaged.onnx").write_bytes(b"\xff" * 40)
    for name in ("missing.onnx", "damaged.onnx"):
        assert demo.main([str(tmp_path / name)]) == 1
        assert capsys.readouterr().err.startswith("error: ")
