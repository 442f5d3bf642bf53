"""A graph's picture, with and without Graphviz."""

import shutil
from xml.etree import ElementTree

import pytest

import tolva
from tolva import ops

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
HOSTILE = '<script>"]; \\N &lt; \x1b'


def chain(names):
    x = last = ops.Data("x", ["batch", 4])
    for name in names:
        last = ops.Softmax(last, name=name)
    return tolva.Graph("net", [x], [last])


def texts(drawing):
    return [element.text.strip() for element in ElementTree.fromstring(drawing.svg()).iterfind(".//{*}text")]


@needs_graphviz
def test_names_stay_text_and_edges_have_shapes():
    graph = chain([HOSTILE])
    assert {"Softmax", HOSTILE.replace("\x1b", "\\x1b"), "(batch, 4)"} <= set(texts(graph.draw()))
    assert "<script>" not in graph._repr_html_()


def test_without_graphviz_there_is_a_table(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    page = chain([HOSTILE, "second"])._repr_html_()
    assert ("<table>" in page, "second" in page, "<script>" in page) == (True, True, False)
    with pytest.raises(tolva.UnsupportedError, match="Graphviz"):
        chain(["a"]).draw().save(tmp_path / "a.svg")


@needs_graphviz
def test_a_large_graph_is_folded_by_its_names():
    shown = texts(chain(f"/layer.{index // 100}/op{index}" for index in range(5000)).draw())
    assert (shown.count("100 nodes"), "/layer.49" in shown) == (50, True)


@pytest.mark.parametrize(("color", "key"), [("device", "cpu"), ("precision", "float32")])
def test_a_plan_colours_the_nodes(color, key):
    graph = chain(["a", "b"])
    assert f'label="{key}"' in graph.draw(tolva.Model(graph).plan, color=color).dot()


def test_long_expressions_give_way_to_the_numbers_of_a_shape():
    x = ops.Data("x", ["batch", 64, "a_height_with_a_very_long_name", "a_width_with_a_long_name"])
    assert "(batch, 64, …, a_width_with_a_long_name)" in tolva.Graph("net", [x], [-x]).draw().dot()
