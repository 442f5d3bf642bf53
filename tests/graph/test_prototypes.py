"""Every prototype agrees with ONNX's schemas, at each opset that it serves."""

import numpy as np
import pytest
from onnx import AttributeProto, TensorProto, defs, helper

from tolva import _core
from tolva._graph import prototype as _prototype
from tolva._graph.prototype import AttributeType, PortFlag

DOMAINS = {"": _prototype.NEWEST_OPSET, "ai.onnx.ml": defs.onnx_ml_opset_version()}
ALIASES = {"TYPE_PROTO": "TYPE", "SPARSE_TENSOR": "TENSOR"}
OURS = [found for found in _prototype.built_in() if found.domain in DOMAINS]


def schemas(prototype):
    """The distinct schemas over the prototype's opsets, each with the last opset that it holds for."""
    found = {}
    for opset in range(prototype.since, DOMAINS[prototype.domain] + 1):
        handle = _core.find_op(prototype.domain, prototype.name, opset)
        if handle and _prototype.of_handle(handle) is prototype:
            schema = defs.get_schema(prototype.name, opset, prototype.domain)
            found[schema.since_version] = schema, opset
    return list(found.values())


def dtype_name(text):
    name = text.rstrip(")").replace(",", "(").rpartition("(")[2].strip().upper()
    return "string" if name == "STRING" else helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name)).name


def default_of(attribute):
    if attribute.default_value.type == AttributeProto.UNDEFINED:
        return None
    value = helper.get_attribute_value(attribute.default_value)
    if isinstance(value, list):
        return [item.decode() if isinstance(item, bytes) else item for item in value]
    return value.decode() if isinstance(value, bytes) else value


def port_differences(ours, theirs, newest):
    names, wanted_names = [port.name for port in ours], [port.name for port in theirs]
    # Names matter to the builder alone, and an older schema may lack optional ports at the end.
    fits_older = len(theirs) <= len(ours) and all(port.optional for port in ours[len(theirs) :])
    if names != wanted_names and (newest or not fits_older):
        yield f"ports are {names}, not {wanted_names}"
        return
    for port, formal in zip(ours, theirs, strict=False):
        dynamic = formal.option == defs.OpSchema.FormalParameterOption.Variadic
        optional = formal.option == defs.OpSchema.FormalParameterOption.Optional or (
            dynamic and not formal.min_arity
        )
        if (
            port.dynamic != dynamic
            or (optional and not port.optional)
            or (newest and port.optional != optional)
        ):
            yield f"{port.name} should have dynamic={dynamic} and optional={optional}"
        wanted = {dtype_name(text) for text in formal.types}
        if not wanted <= set(port.dtypes):
            yield f"{port.name} lacks {sorted(wanted - set(port.dtypes))}"
        for word, flag in (("seq(", PortFlag.SEQUENCES), ("optional(", PortFlag.OPTIONALS)):
            if any(text.startswith(word) for text in formal.types) and not port.flags & flag:
                yield f"{port.name} lacks {flag.name}"


def attribute_differences(prototype, schema, opset):
    ours = {name: spec for name, spec in prototype.attributes.items() if spec.since <= opset}
    for name in ours.keys() ^ schema.attributes.keys():
        yield f"attribute {name} is {'extra' if name in ours else 'missing'}"
    for name in ours.keys() & schema.attributes.keys():
        spec, formal = ours[name], schema.attributes[name]
        kind = ALIASES.get(formal.type.name, formal.type.name)
        if (AttributeType(spec.type).name, spec.required) != (kind, formal.required):
            yield f"attribute {name} should be {kind} with required={formal.required}"
        default = default_of(formal)
        if default is not None and not np.array_equal(spec.default, default):
            yield f"attribute {name} defaults to {spec.default!r}, not {default!r}"


def group_differences(prototype, schema):
    pairs = [
        *zip(prototype.inputs, schema.inputs, strict=False),
        *zip(prototype.outputs, schema.outputs, strict=False),
    ]
    for port, formal in pairs:
        for other, other_formal in pairs:
            plain = not (port.flags | other.flags) & (PortFlag.SEQUENCES | PortFlag.OPTIONALS)
            tied = plain and port.group and port.group == other.group
            if (
                tied
                and formal.type_str != other_formal.type_str
                and len(formal.types | other_formal.types) > 1
            ):
                yield f"{port.name} and {other.name} need not have one dtype"


@pytest.mark.parametrize("prototype", OURS, ids=lambda found: f"{found.name}-{found.since}")
def test_a_prototype_agrees_with_onnx(prototype):
    differences = []
    for schema, opset in schemas(prototype):
        newest = opset == DOMAINS[prototype.domain]
        found = [
            *port_differences(prototype.inputs, schema.inputs, newest),
            *port_differences(prototype.outputs, schema.outputs, newest),
            *attribute_differences(prototype, schema, opset),
            *(group_differences(prototype, schema) if newest else ()),
        ]
        differences += [f"opset {schema.since_version}: {text}" for text in found]
    assert differences == []
    assert prototype.summary.endswith(".")
