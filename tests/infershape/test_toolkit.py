"""tolva.infershape: its stated rules, and its agreement with NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tolva
from tolva.infershape import broadcast, elewise, expand_to_format, is_static, is_unknown_rank, reduce

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
shapes = st.lists(st.integers(0, 3), max_size=4).map(tuple)


@pytest.mark.parametrize(
    ("inputs", "expected", "conservative"),
    [
        ([], (), ()),
        ([(2, 1, 4), (1, 3, 1), ()], (2, 3, 4), (2, 3, 4)),
        ([(-1,), (1,)], (-1,), (-1,)),
        ([(None,), (3,)], (3,), (-1,)),
        ([(-1,), (0,)], (0,), (-1,)),
        ([("n", "n"), ("n", 1)], ("n", "n"), ("n", "n")),
        ([("n",), ("m",)], (-1,), (-1,)),
        ([(-1, -1, 256), (-1, -1, 256)], (-1, -1, 256), (-1, -1, 256)),
        ([(2,), None], None, None),
        ([[-2], (2,)], None, None),
    ],
)
def test_broadcasting(inputs, expected, conservative):
    assert broadcast(*inputs) == elewise(*inputs) == expected
    assert broadcast(*inputs, conservative=True) == elewise(*inputs, conservative=True) == conservative


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ((2, 3, 4, 5), {"axes": [1, 3]}, (2, 4)),
        ((2, 3, 4, 5), {"axes": [1, -1], "keepdims": True}, (2, 1, 4, 1)),
        (("n", -1, 0), {"axes": np.int64(1)}, ("n", 0)),
        ((2, 3), {}, ()),
        ((2, 3), {"axes": [], "empty_axes": "none"}, (2, 3)),
        (None, {}, ()),
        (None, {"keepdims": True}, None),
        (None, {"axes": 0}, None),
        (None, {"axes": 1, "keepdims": True, "assume_rank": 3}, (-1, 1, -1)),
    ],
)
def test_reducing(shape, options, expected):
    assert reduce(shape, **options) == expected


MEANINGS = {
    "NCHW": "C CH CHW", "NHWC": "C HW HWC", "HWCN": "C CN WCN", "CHWN": "C WN HWN", "NDHWC": "C WC HWC DHWC",
    "NCDHW": "C HW DHW CDHW", "DHWCN": "C CN WCN HWCN", "DHWNC": "C NC WNC HWNC",
}  # fmt: skip


@pytest.mark.parametrize("format", MEANINGS)
def test_a_short_shape_is_padded_with_ones(format):
    for letters in ("", *MEANINGS[format].split(), format):
        assert expand_to_format(tuple(letters), format) == tuple(a if a in letters else 1 for a in format)
    assert (expand_to_format((16,), "ND"), expand_to_format(None, format)) == ((16,), None)


def test_what_is_known():
    samples = [(), (0, 2), (-1,), (None,), ("n",), None, [-2]]
    assert [is_static(shape) for shape in samples] == [True, True, False, False, False, False, False]
    assert [is_unknown_rank(shape) for shape in samples] == [False] * 5 + [True] * 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: broadcast((2, 3, 4), (2, 3)), r"input 0 .*\(2, 3, 4\) with input 1 .*axis 2.* 4 and 3"),
        (lambda: reduce((2, 3), [2], True), r"shape \(2, 3\) over axes \(2,\) with keepdims=True"),
        (lambda: reduce(None, 3, assume_rank=2), "axes"),
        (lambda: expand_to_format((1,) * 5, "NCHW"), "more axes"),
        (lambda: broadcast((2, -3)), "not -3"),
        (lambda: broadcast((2.5,)), "not 2.5"),
        (lambda: broadcast("ab"), "a shape is a tuple"),
    ],
)
def test_what_is_certainly_wrong_is_refused(call, message):
    with pytest.raises(tolva.ShapeError, match=message):
        call()


@seeded
@given(st.lists(shapes, max_size=4), st.randoms(), st.booleans())
def test_broadcasting_agrees_with_numpy_whatever_is_hidden(inputs, generator, conservative):
    try:
        expected = np.broadcast_shapes(*inputs)
    except ValueError:
        with pytest.raises(tolva.ShapeError):
            broadcast(*inputs)
        return
    assert broadcast(*inputs) == expected
    hidden = [tuple(generator.choice([size, -1, f"is{size}"]) for size in shape) for shape in inputs]
    for size, real in zip(broadcast(*hidden, conservative=conservative), expected, strict=True):
        assert size in (real, -1, f"is{real}")


@seeded
@given(shapes, st.lists(st.integers(-5, 4), min_size=1, max_size=3), st.booleans())
def test_reducing_agrees_with_numpy(shape, axes, keepdims):
    if all(-len(shape) <= axis < len(shape) for axis in axes):
        distinct = tuple({axis % len(shape) for axis in axes})
        assert reduce(shape, axes, keepdims) == np.zeros(shape).sum(distinct, keepdims=keepdims).shape
    else:
        with pytest.raises(tolva.ShapeError):
            reduce(shape, axes, keepdims)
