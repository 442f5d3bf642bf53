"""An operator works on narrow types a block at a time: with little memory, and to the same result."""

import ml_dtypes
import numpy as np
import pytest

import tolva
from tests.support import assert_close, node_model
from tolva._graph import prototype as _prototype

WIDER = {"bool": "int64", "uint8": "int64", "int8": "int64", "int16": "int64", "int32": "int64"}
WIDER |= {"float16": "float64", "bfloat16": "float64", "float32": "float64"}
COUNT = 1 << 18
ROW, TABLE, IMAGE = (COUNT,), (COUNT // 200, 200), (1, 4, 256, 256)
ONE_THREAD = tolva.Context(threads=1)


def values(shape, dtype):
    numbers = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 100, shape, np.int8)
    return (numbers / np.float32(64) if "float" in dtype else numbers).astype(
        getattr(ml_dtypes, dtype, dtype)
    )


def along_each_axis(name, make):
    return [(name, ROW, make(0)), (name, TABLE, make(0)), (name, TABLE, make(1))]


def indices(*shape):
    return np.random.default_rng(1).integers(0, 100, shape)


# An operator, its first input's shape, and then its other inputs and its attributes. A shape among the inputs
# stands for a tensor of the first one's type.
CALLS = [
    *along_each_axis("CumSum", lambda axis: [np.int64(axis), {"reverse": axis, "exclusive": 1}]),
    *along_each_axis("ArgMax", lambda axis: [{"axis": axis, "select_last_index": 1}]),
    *along_each_axis("ReduceSum", lambda axis: [np.int64([axis]), {}]),
    *along_each_axis("ReduceMax", lambda axis: [np.int64([axis]), {}]),
    *along_each_axis("ReduceLogSumExp", lambda axis: [np.int64([axis]), {}]),
    *along_each_axis("LogSoftmax", lambda axis: [{"axis": axis}]),
    *along_each_axis("Hardmax", lambda axis: [{"axis": axis}]),
    *along_each_axis("LpNormalization", lambda axis: [{"axis": axis}]),
    ("CumProd", TABLE, [np.int64(1), {}]),
    ("TopK", ROW, [np.int64([3]), {"outputs": 2}]),
    ("LayerNormalization", ROW, [ROW, ROW, {}]),
    ("LayerNormalization", TABLE, [(TABLE[0], 1), {}]),
    ("RMSNormalization", TABLE, [(200,), {}]),
    ("InstanceNormalization", IMAGE, [(4,), (4,), {}]),
    ("BatchNormalization", (COUNT // 300, 300), [(300,)] * 4 + [{}]),
    ("LRN", IMAGE, [{"size": 3}]),
    ("SoftmaxCrossEntropyLoss", TABLE, [indices(TABLE[0]).astype(np.int32), {}]),
    # This one works in bands of a share of the second-level cache, so its image must dwarf that.
    ("MaxPool", (1, 4, 1024, 1024), [{"kernel_shape": [2, 2], "strides": [2, 2]}]),
    ("MaxPool", IMAGE, [{"kernel_shape": [4, 4], "strides": [4, 4], "outputs": 2}]),
    ("AveragePool", (1, 3, 300, 300), [{"kernel_shape": [3, 3]}]),
    ("LpPool", IMAGE, [{"kernel_shape": [2, 2], "strides": [2, 2]}]),
    ("Resize", IMAGE, [None, np.float32([1, 1, 0.5, 0.5]), {"mode": "linear"}]),
    ("Resize", (1, 64, 64, 64), [None, np.float32([1, 2, 1, 1]), {"mode": "linear"}]),
    ("GridSample", IMAGE, [np.float32([[[[0, 0.5], [-0.25, 0.125]]]]), {}]),
    ("RoiAlign", (1, 64, 64, 64), [(2, 4), np.int64([0, 0]), {}]),
    ("Col2Im", (1, 64, 63 * 63), [np.int64([64, 64]), np.int64([2, 2]), {}]),
    ("MatMul", (500, 600), [(600, 70), {}]),
    ("MatMul", (4 * COUNT,), [(4 * COUNT,), {}]),
    ("Gemm", (600, 500), [(600, 300), (300,), {"transA": 1}]),
    ("Einsum", (600, 500), [(600, 70), {"equation": "ki,kj->ij"}]),
    ("Einsum", TABLE, [{"equation": "ij->j"}]),
    ("RotaryEmbedding", (1, 4, 1024, 64), [(1, 1024, 24), (1, 1024, 24), {"rotary_embedding_dim": 48}]),
    ("Det", (COUNT // 4, 2, 2), [{}]),
    ("Conv", (1, 1, 16, 16, 32, 32), [(1, 1, 1, 1, 2, 2), {"strides": [2] * 4}]),
    ("Dropout", TABLE, [np.float32(0.5), np.array(True), {"seed": 1}]),
    ("Multinomial", (1, COUNT), [{"seed": 1.0, "sample_size": 20}]),
    ("ScatterElements", TABLE, [indices(50, 200), (50, 200), {"reduction": "add"}]),
    ("ScatterND", TABLE, [13 * indices(90, 1), (90, 200), {"reduction": "max"}]),
    ("ScatterND", TABLE, [13 * indices(90, 1), (90, 200), {"reduction": "mean"}]),
    ("MaxPool", (1, 1, 2 * COUNT), [{"kernel_shape": [5], "strides": [2], "pads": [2, 1]}]),
    ("AveragePool", (1, 2, COUNT), [{"kernel_shape": [3], "dilations": [7], "pads": [5, 5]}]),
    ("AveragePool", (1, 1, COUNT), [{"kernel_shape": [40], "strides": [9], "ceil_mode": 1}]),
    ("LSTM", (500, 3, 600), [(2, 32, 600), (2, 32, 8), {"direction": "bidirectional", "hidden_size": 8}]),
    (
        "GRU",
        (3, 500, 600),
        [(1, 15, 600), (1, 15, 5), (1, 30), {"layout": 1, "outputs": 2, "hidden_size": 5}],
    ),
    ("CausalConvWithState", (1, 2, COUNT), [(2, 1, 3), (2,), (1, 2, 10), {"dilation": 5, "outputs": 2}]),
    (
        "CausalConvWithState",
        (1, COUNT // 4, 1),
        [(COUNT // 4, 1, 4), None, (1, COUNT // 4, 3), {"outputs": 2}],
    ),
    (
        "LinearAttention",
        (1, 2048, 40),
        [
            (1, 2048, 20),
            (1, 2048, 38),
            {"q_num_heads": 4, "kv_num_heads": 2, "update_rule": "linear", "outputs": 2},
        ],
    ),
    ("Conv", (1, 20, COUNT // 16), [(20, 1, 7), (20,), {"group": 20, "pads": [9, 2], "dilations": [3]}]),
    (
        "Conv",
        (2, 16, 6, 50, 60),
        [(32, 2, 3, 3, 2), {"group": 8, "pads": [3, 1, 0] * 2, "strides": [1, 2, 3]}],
    ),
    ("ConvTranspose", (1, 16, 100, 100), [(16, 1, 4, 3), {"group": 16, "strides": [2, 4]}]),
    ("Attention", (1, 4, 300, 21), [(1, 2, 300, 21), (1, 2, 300, 40), (300, 300), {"is_causal": 1}]),
    ("Attention", (2, 2, 50, 16), [(2, 2, 2000, 16), (2, 2, 2000, 16), (2000,), {}]),
    ("Attention", (2, 6, 2, 36), [(2, 2, 2001, 36), (2, 2, 2001, 70), (2, 1, 2, 2001), {}]),
    ("Attention", (1, 4, 1, 32), [(1, 2, 1, 32)] * 2 + [None] + [(1, 2, 2000, 32)] * 2 + [{"outputs": 3}]),
    ("MaxRoiPool", (1, 1, 512, 512), [(1, 5), {"pooled_shape": [2, 2]}]),
    ("RoiAlign", (1, 1, 512, 512), [(2, 4), np.int64([0, 0]), {"sampling_ratio": 2, "spatial_scale": 300.0}]),
    ("DeformConv", (1, 64, 96, 96), [(500, 64, 3, 3), (1, 18, 3, 3), (500,), {"strides": [40, 40]}]),
]
# These may need a copy in another layout, or the loss its logarithms, but in the input's own type.
COPY_THEIR_OPERANDS = {"MaxPool", "LpPool", "GridSample", "RoiAlign", "Einsum", "SoftmaxCrossEntropyLoss"}
COPY_THEIR_OPERANDS |= {"Conv", "ConvTranspose", "DeformConv"}
NEWEST = {found.name: found for found in _prototype.built_in() if not found.domain}


def run(op, inputs, **options):
    source, feed = node_model(op, inputs, opset=NEWEST[op].opset, **options)
    model = tolva.Model(source, ONE_THREAD)
    return list(model.run(feed)), model.plan.arena_bytes


def narrow_types(op):
    return [dtype for dtype in WIDER if dtype in NEWEST[op].inputs[0].dtypes]


@pytest.mark.parametrize(("op", "shape", "rest"), CALLS, ids=[f"{op}{list(shape)}" for op, shape, _ in CALLS])
def test_a_narrow_type_needs_no_wide_copy_and_gives_the_wide_result(op, shape, rest):
    *given, options = [shape, *rest]
    for dtype in [dtype for dtype in narrow_types(op) if dtype != "bool" or op == "ReduceMax"]:
        inputs = [values(item, dtype) if isinstance(item, tuple) else item for item in given]
        results, arena_bytes = run(op, inputs, **options)
        input_bytes = sum(item.nbytes for item in inputs if item is not None)
        copies = input_bytes + sum(result.nbytes for result in results) if op in COPY_THEIR_OPERANDS else 0
        assert arena_bytes < max(input_bytes, 1.5 * copies), dtype
        wide = next(d for d in (WIDER[dtype], "float64", "float32") if d in NEWEST[op].inputs[0].dtypes)
        widened = [a.astype(wide) if isinstance(b, tuple) else a for a, b in zip(inputs, given, strict=True)]
        for actual, expected in zip(results, run(op, widened, **options)[0], strict=True):
            with np.errstate(over="ignore"):
                tolerance = {"float16": 2e-3, "bfloat16": 2e-2}.get(dtype, 1e-5)
                assert_close(actual, expected.astype(actual.dtype), tolerance)


def takes_one_tensor(found):
    needs = [port for port in found.inputs if not port.optional]
    return len(needs) == 1 and not any(attribute.required for attribute in found.attributes.values())


def test_no_operator_of_one_input_widens_it():
    tried = 0
    for op in filter(lambda name: takes_one_tensor(NEWEST[name]), NEWEST):
        # Det eliminates in a float64 copy of one matrix, and Unique sorts a key for each element.
        for dtype in narrow_types(op)[::2] if op not in ("Det", "Unique") else []:
            x = values(IMAGE if op.startswith(("Global", "MeanVariance")) else (1, COUNT), dtype)
            try:
                _, arena_bytes = run(op, [x])
            except (tolva.ModelError, tolva.ShapeError):
                continue  # It takes another rank, or a sequence.
            tried += 1
            assert arena_bytes <= x.nbytes, (op, dtype)
    assert tried > 150


@pytest.mark.parametrize(("rows", "depth", "columns"), [(500, 1024, 20), (250, 2048, 300)])
def test_a_stored_matrix_multiplies_a_large_16_bit_input_a_slab_at_a_time(rows, depth, columns):
    a, b = values((rows, depth), "float16"), values((depth, columns), "float16")
    (result,), arena_bytes = run("MatMul", [a, b], constant=[1])
    assert arena_bytes < a.nbytes
    assert_close(result, (np.float32(a) @ np.float32(b)).astype(np.float16), 1e-3)


def run_contrib(op, inputs, threads=1, **options):
    source, feed = node_model(op, inputs, domain="com.microsoft", opset=1, **options)
    model = tolva.Model(source, tolva.Context(threads=threads))
    return list(model.run(feed)), model.plan.arena_bytes


@pytest.mark.parametrize("constant", [[1, 2], []])
def test_block_weights_multiply_a_16_bit_input_a_slab_at_a_time(constant):
    a, codes, scales = (
        values((1000, 512), "float16"),
        values((40, 16, 16), "uint8"),
        values((640,), "float16"),
    )
    options = {"K": 512, "N": 40, "bits": 4, "block_size": 32, "constant": constant}
    (result,), arena_bytes = run_contrib("MatMulNBits", [a, codes, scales], **options)
    assert arena_bytes < a.nbytes / 2
    (wide,), _ = run_contrib("MatMulNBits", [np.float32(a), codes, np.float32(scales)], 3, **options)
    np.testing.assert_array_equal(result, np.float16(wide))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("tokens", [1, 30])
def test_grouped_attention_reads_its_cache_in_16_bits(dtype, tokens):
    def inputs(kind):
        shapes = [(1, tokens, 128), (1, tokens, 64), (1, tokens, 64), (1, 2, 3000, 32), (1, 2, 3000, 32)]
        lengths = [np.int32([2999 + tokens]), np.int32(3000 + tokens)]
        return (
            [values(shape, dtype).astype(kind) for shape in shapes]
            + lengths
            + [values((4000, 16), dtype).astype(kind)] * 2
        )

    narrow = inputs(getattr(ml_dtypes, dtype, dtype))
    options = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3}
    results, arena_bytes = run_contrib("GroupQueryAttention", narrow, **options)
    assert arena_bytes < narrow[3].nbytes / 4
    wide, _ = run_contrib("GroupQueryAttention", inputs(np.float32), **options)
    shared, _ = run_contrib("GroupQueryAttention", narrow, 3, **options)
    for actual, expected, on_threads in zip(results, wide, shared, strict=True):
        assert_close(actual, expected.astype(actual.dtype), 2e-3 if dtype == "float16" else 2e-2)
        assert actual.tobytes() == on_threads.tobytes()


@pytest.mark.parametrize("mask_dtype", ["float16", "int8"])
@pytest.mark.parametrize("queries", [1, 40])
def test_attention_skips_16_bit_keys_only_if_they_are_finite(queries, mask_dtype):
    query, key, value = (values((1, 2, length, 20), "float16") for length in (queries, 200, 200))
    mask = np.where(np.arange(200) < 120, 1, -60000 if mask_dtype == "float16" else -128).astype(mask_dtype)
    value[0, 1, 190, 19] = np.inf
    (result,), _ = run("Attention", [query, key, value, mask])
    (wide,), _ = run("Attention", [np.float32(array) for array in (query, key, value, mask)])
    np.testing.assert_array_equal(result, np.float16(wide))
    assert np.isnan(result).sum() == queries


def test_indices_become_offsets_a_piece_at_a_time():
    data, picks = values((3, 100), "uint8"), indices(3, 100_000).astype(np.int32) - 50
    places = np.random.default_rng(0).permutation(COUNT)[:, None]
    updates = values(ROW, "uint8")
    for op, inputs, options, expected in [
        ("Gather", [data, picks], {"axis": 1}, data[:, picks]),
        (
            "GatherND",
            [data, np.int64(picks[..., None])],
            {"batch_dims": 1},
            np.take_along_axis(data, picks, 1),
        ),
        ("ScatterND", [0 * updates, places, updates], {}, updates[np.argsort(places[:, 0])]),
    ]:
        (result,), arena_bytes = run(op, inputs, **options)
        assert arena_bytes < inputs[1].nbytes / 4, op
        assert_close(result, expected)
        source, feed = node_model(op, inputs, **options)
        model = tolva.Model(source, tolva.Context(threads=3))
        assert_close(model.run(feed)[0], expected)
        feed["x1"] = feed["x1"].copy()
        feed["x1"].flat[[-5, -1]] = 7_654_321, 7_777_777
        with pytest.raises(tolva.RunError, match="index 7654321 is out of range"):
            model.run(feed)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "float16"])
def test_selecting_by_value_needs_no_list_of_all_positions(dtype):
    x = np.random.default_rng(0).integers(-60, 60, 1 << (20 if "8" in dtype else 22), np.int8).astype(dtype)
    rare = x == 7
    allocator = tolva.Allocator()
    context = tolva.Context(threads=1, allocator=allocator)

    def select(op, inputs, **options):
        source, feed = node_model(op, inputs, **options)
        return list(tolva.Model(source, context).run(feed))

    assert_close(select("NonZero", [rare.reshape(-1, 64)])[0], np.stack(np.nonzero(rare.reshape(-1, 64))))
    assert_close(select("Compress", [x, rare])[0], x[rare])
    # NumPy's own sort of float16 can come out unsorted under AVX-512.
    assert_close(select("Unique", [x])[0], np.unique(np.float32(x[:70_000])).astype(dtype))
    assert allocator.peak < 1.2 * x.nbytes
    x = x[:70_000] * np.where(np.arange(70_000) % 2, -1, 1).astype(dtype)  # Both zeros, of a float.
    expected = np.unique(x, return_index=True, return_inverse=True, return_counts=True)
    for actual, wanted in zip(select("Unique", [x], outputs=4), expected, strict=True):
        assert_close(actual, wanted)
    assert_close(select("Unique", [x], sorted=0)[0], x[np.sort(expected[1])])
