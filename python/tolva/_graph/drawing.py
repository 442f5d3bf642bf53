"""Pictures of graphs: SVG by Graphviz's `dot`, or a table where that is not installed.

A picture of thousands of nodes takes minutes to lay out and shows nothing. So a large graph is folded: nodes
that only prepare constants are left out, and those that follow each other and share a name's prefix, such as
"/encoder/layer.3", become one box.
"""

import html
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby, takewhile
from typing import Any

from tolva import _core
from tolva._base.errors import ConfigError, UnsupportedError
from tolva._base.info import Named, TensorInfo
from tolva._base.text import Table, printable
from tolva._graph.node import Node, Tensor

MOST_BOXES = 150
MOST_ROWS = 5000
_FEWEST_FOLDED, _MOST_FOLDED = 6, 80
_MOST_LETTERS = 48
_MOST_SHAPE_LETTERS = _MOST_LETTERS - len(" ()")
_MOST_PORTS = 12  # Inputs, or outputs, that get a box each.
_LAYOUT_SECONDS = 20
_PLAIN = "#f1f3f5"
# Light fills that keep black text readable, and differ for the common kinds of colour blindness.
_FILLS = ("#a6cee3", "#fdbf6f", "#b2df8a", "#cab2d6", "#fb9a99", "#ffff99")
_FOLDED_AWAY = "no step"
# Exporters write so many of these that they would hide what a folded box computes.
_PLUMBING = {"Cast", "Concat", "Gather", "Reshape", "Shape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}


def _quoted(*lines: str) -> str:
    """A DOT string. Graphviz reads entities and backslashes even inside quotes."""
    short = (line if len(line) <= _MOST_LETTERS else f"…{line[1 - _MOST_LETTERS :]}" for line in lines)
    safe = (printable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in short)
    return '"' + "\\n".join(safe) + '"'


def _varying(nodes: Sequence[Node]) -> list[Node]:
    """The nodes that an input reaches. The others only prepare constants."""
    reached: dict[Node, None] = {}
    for node in nodes:
        if any(tensor.node in reached or tensor.node.type == "Data" for tensor in node._sources()):
            reached[node] = None
    return list(reached) or list(nodes)


def _fold(nodes: Sequence[Node]) -> list[list[Node]]:
    """Runs of consecutive nodes, so that the folded graph has no cycles either."""
    nodes = nodes if len(nodes) <= MOST_BOXES else _varying(nodes)
    if len(nodes) <= MOST_BOXES:
        return [[node] for node in nodes]
    paths: dict[Node, list[str]] = {}
    path: list[str] = []
    for node in nodes:
        path = paths[node] = node.name.strip("/").split("/")[:-1] or path
    for depth in range(max(map(len, paths.values())), 0, -1):
        scopes = {node: path[:depth] for node, path in paths.items()}
        runs = [list(run) for _, run in groupby(nodes, scopes.get)]
        if _FEWEST_FOLDED <= len(runs) <= _MOST_FOLDED:
            return runs
    size = -(-len(nodes) // (_MOST_FOLDED // 2))
    return [list(nodes[start : start + size]) for start in range(0, len(nodes), size)]


def _label(run: Sequence[Node]) -> str:
    if len(run) == 1:
        return _quoted(run[0].type, run[0].name)
    levels = zip(*(node.name.split("/")[:-1] for node in run if "/" in node.name), strict=False)
    scope = "/".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))
    common = sorted(Counter(node.type for node in run).most_common(), key=lambda item: item[0] in _PLUMBING)[
        :3
    ]
    summary = ", ".join(f"{count} {name}" for name, count in common)
    return _quoted(*([scope] if scope else [f"{run[0].name} …", run[-1].name]), f"{len(run)} nodes", summary)


class Drawing:
    """A graph's picture. A notebook shows it; `save` writes it as SVG, PNG, PDF or DOT."""

    def __init__(
        self,
        name: str,
        nodes: Sequence[Node],
        inputs: Named[Tensor],
        outputs: Named[Tensor],
        infos: Mapping[str, TensorInfo],
        plan: Any,
        color: str,
    ) -> None:
        if color not in ("device", "precision"):
            raise ConfigError(f"color is 'device' or 'precision', not {color!r}")
        self._name, self._nodes, self._infos = name, list(nodes), infos
        self._inputs, self._outputs = inputs, outputs
        self._heading = color if plan is not None else ""
        steps = getattr(plan, "plan", plan).steps if plan is not None else ()
        self._shades = {
            name: str(step.device if color == "device" else step.dtype)
            for step in steps
            for name in step.nodes
        }
        shades = sorted(set(self._shades.values()))
        self._fills = {shade: _FILLS[index % len(_FILLS)] for index, shade in enumerate(shades)}

    def _shape(self, tensor: Tensor) -> str:
        info = self._infos.get(tensor.name)
        if info is None or info.shape is None:
            return ""
        sizes = ["?" if size == -1 else str(size) for size in info.shape]
        for longest in sorted(sizes, key=len, reverse=True):  # Whole expressions give way, so numbers stay.
            if len(", ".join(sizes)) > _MOST_SHAPE_LETTERS and not longest.isdigit():
                sizes[sizes.index(longest)] = "…"
        return f"({', '.join(sizes)})"

    def _box(self, run: Sequence[Node]) -> str:
        counts = Counter(self._shades[node.name] for node in run if node.name in self._shades)
        total = sum(counts.values())
        stripes = [f"{self._fills[shade]};{count * 1000 // total / 1000}" for shade, count in counts.items()]
        if len(stripes) > 1:
            return f'label={_label(run)}, style=striped, fillcolor="{":".join(stripes)}"'
        return f'label={_label(run)}, fillcolor="{self._fills[next(iter(counts))] if counts else _PLAIN}"'

    def _ports(self, side: str, ports: Sequence[tuple[str, Tensor]]) -> tuple[list[str], list[str]]:
        """The statements that draw the inputs or the outputs, and the box of each."""
        labels = [
            _quoted(name, self._infos[name]._type() if name in self._infos else "") for name, _ in ports
        ]
        if len(ports) > _MOST_PORTS:
            kept = _MOST_PORTS // 3
            labels[kept:] = [_quoted(f"{ports[kept][0]} …", f"{len(ports) - kept} {side}s")]
        lines = [
            f'{side}{i} [label={label}, shape=ellipse, fillcolor="white"]' for i, label in enumerate(labels)
        ]
        return lines, [f"{side}{min(index, len(labels) - 1)}" for index in range(len(ports))]

    def dot(self) -> str:
        """The picture in Graphviz's language."""
        runs = _fold(self._nodes)
        inputs, outputs = self._inputs.items(), self._outputs.items()
        lines, input_boxes = self._ports("input", inputs)
        output_lines, output_boxes = self._ports("output", outputs)
        lines += [*output_lines, *(f"n{index} [{self._box(run)}]" for index, run in enumerate(runs))]
        boxes = {node: f"n{index}" for index, run in enumerate(runs) for node in run}
        boxes |= {tensor.node: box for (_, tensor), box in zip(inputs, input_boxes, strict=True)}
        uses = [(tensor, boxes[node]) for run in runs for node in run for tensor in node._sources()]
        uses += [(tensor, box) for (_, tensor), box in zip(outputs, output_boxes, strict=True)]
        edges: dict[tuple[str, str], set[Tensor]] = {}
        for tensor, target in uses:
            if boxes.get(tensor.node, target) != target:
                edges.setdefault((boxes[tensor.node], target), set()).add(tensor)
        labelled: set[Tensor] = set()  # A tensor's shape is shown once.
        for (source, target), tensors in edges.items():
            shown = len(tensors) == 1 and not tensors <= labelled
            labelled |= tensors
            label = f" [label={_quoted(' ' + self._shape(*tensors))}]" if shown else ""
            lines.append(f"{source} -> {target}{label}")
        waits = {(boxes.get(earlier), boxes[node]) for node in boxes for earlier in node._controls}
        lines += sorted(f"{a} -> {b} [style=dashed]" for a, b in waits if a and a != b)
        style = [
            'graph [bgcolor="white", ranksep=0.25, nodesep=0.3]',
            'node [shape=box, style="filled,rounded", color="#868e96", fontname="Helvetica", fontsize=10]',
            'edge [color="#868e96", fontcolor="#495057", fontname="Helvetica", fontsize=9, arrowsize=0.6]',
        ]
        return "digraph {\n" + "".join(f"  {line}\n" for line in (*style, *lines, *self._legend())) + "}\n"

    def _legend(self) -> list[str]:
        fills = dict(self._fills)
        if self._heading and any(node.name not in self._shades for node in self._nodes):
            fills[_FOLDED_AWAY] = _PLAIN
        keys = [
            f'key{i} [label={_quoted(name)}, fillcolor="{fill}"]'
            for i, (name, fill) in enumerate(fills.items())
        ]
        title = f'label={_quoted(self._heading)}; fontname="Helvetica"; fontsize=10; color="#ced4da"'
        return [f"subgraph cluster_legend {{ {title}; {'; '.join(keys)} }}"] if keys else []

    def _render(self, format: str) -> bytes:
        import shutil  # These two take longer to import than the whole builder.
        import subprocess

        program = shutil.which("dot")
        if program is None:
            raise UnsupportedError("drawing needs Graphviz, whose program `dot` is not on the PATH")
        try:
            source = self.dot().encode()
            done = subprocess.run(
                [program, f"-T{format}"],
                input=source,
                capture_output=True,
                check=True,
                timeout=_LAYOUT_SECONDS,
            )
        except (OSError, subprocess.SubprocessError) as error:
            raise UnsupportedError(f"Graphviz could not draw the graph: {error}") from error
        return done.stdout

    def svg(self) -> str:
        text = self._render("svg").decode()
        return text[text.index("<svg") :]

    def save(self, path: str | os.PathLike[str]) -> None:
        format = os.path.splitext(path)[1].lower().lstrip(".")
        if format not in ("svg", "png", "pdf", "dot"):
            raise ConfigError(
                f"cannot tell the format of {os.fspath(path)!r}; end it with .svg, .png, .pdf or .dot"
            )
        _core.write_file(path, self.dot().encode() if format == "dot" else self._render(format))

    def _table(self) -> Table:
        header = ["node", "operator", "inputs", "shape", *([self._heading] if self._heading else [])]
        rows = [
            [
                node.name,
                node.type,
                ", ".join(tensor.name for tensor in node._sources()),
                " ".join(self._shape(tensor) for tensor in node._outputs if tensor._kept),
                self._shades.get(node.name, _FOLDED_AWAY),
            ][: len(header)]
            for node in self._nodes[:MOST_ROWS]
        ]
        more = len(self._nodes) - len(rows)
        return Table(header, "<" * len(header), rows, f"and {more} more nodes" if more else "")

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        note = ""
        try:
            body = re.sub(r"<!--.*?-->\n?", "", self.svg())
            if len(self._nodes) > MOST_BOXES:
                note = "Constants are left out, and neighbours may share a box; extract() shows a part."
        except UnsupportedError:
            body = self._table().html()
        caption = html.escape(f"{printable(self._name)}: {len(self._nodes)} nodes. {note}".strip())
        return f'<div><p>{caption}</p><div style="max-height: 720px; overflow: auto">{body}</div></div>'
