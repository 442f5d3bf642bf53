"""csrc/formats/onnx/opset_types.def says what onnx.defs says. Run this file to write it anew."""

import collections
import itertools
import re
import textwrap
from pathlib import Path

import onnx.defs

TABLE = Path(__file__).parents[3] / "csrc/formats/onnx/opset_types.def"
LOWEST_TARGET = 11
HEAD = """\
// TV_OPSET_TYPES(opset, first, dtypes, port flags, operators): the opset let these operators take those
// types, at their inputs from `first` on and, if that is 0, at their outputs.
// Written from ONNX's schemas by tests/formats/onnx/test_opset_types.py.
"""
DTYPES = {"float": "FLOAT32", "double": "FLOAT64"}
KINDS = {"seq": "TV_SEQUENCES", "optional": "TV_OPTIONALS"}


def words_of(port):
    return {word for text in port.types for word in re.findall(r"\w+", text)} - {"tensor"}


def additions(older_ports, newer_ports):
    return [words_of(new) - words_of(old) for old, new in zip(older_ports, newer_ports, strict=False)]


def table():
    schemas = [schema for schema in onnx.defs.get_all_schemas_with_history() if not schema.domain]
    schemas.sort(key=lambda schema: (schema.name, schema.since_version))
    rows = collections.defaultdict(list)
    for older, newer in itertools.pairwise(schemas):
        inputs, outputs = additions(older.inputs, newer.inputs), additions(older.outputs, newer.outputs)
        added = set().union(*inputs, *outputs)
        if older.name == newer.name and newer.since_version > LOWEST_TARGET and added:
            first = 0 if any(outputs) else next(index for index, words in enumerate(inputs) if words)
            rows[newer.since_version, first, tuple(sorted(added))].append(newer.name)
    text = HEAD
    for (opset, first, words), names in sorted(rows.items()):
        dtypes = "|".join(f"TV_ONLY(TV_{DTYPES.get(w, w.upper())})" for w in words if w not in KINDS) or "0"
        kinds = "|".join(KINDS[word] for word in words if word in KINDS) or "0"
        pieces = " ".join(f'"~{name}"' for name in names)
        row = f"TV_OPSET_TYPES({opset}, {first}, {dtypes}, {kinds}, {pieces})".replace("|", " | ")
        lines = textwrap.wrap(row, 110, subsequent_indent=" " * 4, break_long_words=False)
        text += "".join(line.replace('" "', "").replace("~", " ") + "\n" for line in lines)
    return text


def test_the_table_agrees_with_the_schemas():
    assert TABLE.read_text() == table()


if __name__ == "__main__":
    TABLE.write_text(table())
