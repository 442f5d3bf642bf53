"""Writes what is derived from the operators' prototypes: the stub of tolva.ops, and the table of operators.

`make generated` runs it. With --check it only fails if a file is out of date.
"""

import inspect
import keyword
import sys
from itertools import groupby
from pathlib import Path

from tolva import ops
from tolva._graph.attributes import DTYPE_ATTRIBUTES
from tolva._graph.node import class_of
from tolva._graph.prototype import AttributeType, built_in, find

ROOT = Path(__file__).parent.parent
NOTICE = "Written by `make generated` from the prototypes in csrc/ops. Do not edit."

STUB_HEADER = f'''\
# {NOTICE}
# ruff: noqa
# fmt: off
"""{ops.__doc__}"""

from collections.abc import Sequence
from typing import Any, Self

from numpy.typing import ArrayLike, DTypeLike

from tolva._graph.graph import Graph
from tolva._base.info import TensorInfo
from tolva._graph.node import Const as Const, Data as Data, Node, Tensor

_Input = Tensor | Node | tuple[Node, int | str] | ArrayLike | None
_Key = int | str | None

def of_domain(domain: str) -> Any: ...
'''
ANNOTATIONS = {
    AttributeType.INT: "int",
    AttributeType.FLOAT: "float",
    AttributeType.STRING: "str",
    AttributeType.TENSOR: "ArrayLike",
    AttributeType.GRAPH: "Graph",
    AttributeType.TYPE: "TensorInfo",
    AttributeType.INTS: "Sequence[int]",
    AttributeType.FLOATS: "Sequence[float]",
    AttributeType.STRINGS: "Sequence[str]",
}
PARAMETERS = {
    "self": "self",
    "item": "item: int",
    "count": "count: int",
    "source": "source: _Input",
    "output": "output: _Key = None",
    "shape": "*, shape: Any = None",
    "dtype": "dtype: Any = None",
    "format": "format: str | None = None",
}


def annotation(attribute):
    is_dtype = attribute.type == AttributeType.INT and attribute.name in DTYPE_ATTRIBUTES
    return "int | DTypeLike" if is_dtype else ANNOTATIONS[attribute.type]


def class_stub(prototype):
    inputs = [f"*{p.name}: _Input" if p.dynamic else f"{p.name}: _Input = None" for p in prototype.inputs]
    keywords = [
        f"{name}: {annotation(spec)} = {'...' if spec.default is None else spec.default_text()}"
        for name, spec in prototype.attributes.items()
        if not keyword.iskeyword(name)
    ]
    star = [] if any(port.dynamic for port in prototype.inputs) else ["*"]
    parameters = ", ".join(["self", *inputs, *star, "name: str | None = None", *keywords])
    lines = [
        f"class {prototype.name}(Node):",
        f'"""{prototype.summary}"""',
        f"def __init__({parameters}) -> None: ...",
    ]
    for name, setter in vars(class_of(prototype)).items():
        if name.startswith("set_attr_"):
            spec = prototype.attributes[name.removeprefix("set_attr_")]
            lines.append(f"def {name}(self, value: {annotation(spec)}) -> Self: ...")
        elif not name.startswith("_"):
            parameters = ", ".join(PARAMETERS[key] for key in inspect.signature(setter).parameters)
            lines.append(f"def {name}({parameters}) -> Self: ...")
    return "\n    ".join(lines) + "\n"


def stub():
    current = [found for found in built_in() if found is find("", found.name)]
    return "\n".join([STUB_HEADER, *map(class_stub, current)])


def ports_text(ports):
    return ", ".join(f"{p.name}{'…' if p.dynamic else '?' if p.optional else ''}" for p in ports)


def table_row(versions):
    newest = versions[-1]
    opsets = f"{versions[0].since} to {newest.until}" if newest.until else f"{versions[0].since}+"
    attributes = ", ".join(f"**{name}**" if a.required else name for name, a in newest.attributes.items())
    signature = f"{ports_text(newest.inputs)} → {ports_text(newest.outputs)}"
    cells = [
        newest.name,
        opsets,
        signature,
        attributes,
        newest.summary.replace("|", r"\|").replace("*", r"\*"),
    ]
    return f"| {' | '.join(cells)} |"


def table():
    lines = [
        f"<!-- {NOTICE} -->",
        "# Operators",
        "",
        "These are the built-in operators, with the inputs, outputs and attributes of their newest opset.",
        "`?` marks an optional input or output, `…` one that takes any number, bold a required attribute.",
        "`help(tolva.ops.Conv)` adds dtypes, defaults and allowed values. Some other operators of",
        "`com.microsoft` are [rewritten](format.md#onnx-runtimes-operators) into these when a file is read.",
        "To add one, see [Custom operators](custom-operators.md).",
    ]
    for domain, prototypes in groupby(built_in(), lambda found: found.domain):
        rows = [table_row(list(versions)) for _, versions in groupby(prototypes, lambda found: found.name)]
        lines += ["", f"## {domain or 'ai.onnx'} ({len(rows)})", ""]
        lines += ["| Operator | Opsets | Inputs → outputs | Attributes | Computes |", "|---" * 5 + "|", *rows]
    return "\n".join(lines) + "\n"


def main():
    for name, text in {"python/tolva/ops.pyi": stub(), "docs/operators.md": table()}.items():
        if "--check" not in sys.argv:
            (ROOT / name).write_text(text, "utf-8")
        elif (ROOT / name).read_text("utf-8") != text:
            sys.exit(f"{name} is out of date; run `make generated`")


if __name__ == "__main__":
    main()
