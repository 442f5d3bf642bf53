"""An Einsum that spells a product becomes that MatMul, and gets all that a MatMul gets."""

import pickle

import numpy as np
import onnx
import pytest

import tolva
from tests.devices.requirements import require_opencl
from tests.passes.rewriting import floats, steps_of
from tests.support import assert_close, check_model, node_model, parse_model, random

VIEWS = {"Reshape", "Transpose", "Split"}
SIZES = {"b": 2, "s": 5, "d": 80, "h": 3, "k": 21, "o": 72}


def arithmetic(steps):
    return [step for step in steps if step not in VIEWS]


def arithmetic_of(model):
    return arithmetic(step.type for step in model.plan.steps)


def operands_of(equation, sizes=SIZES):
    terms = equation.split("->")[0].split(",")
    return [random(*(sizes[letter] for letter in term), seed=seed) for seed, term in enumerate(terms)]


def einsum_model(equation, inputs, constant=(), **options):
    return node_model("Einsum", inputs, constant=constant, equation=equation, **options)


def random_equation(generator, sizes):
    """An equation that is usually a chain of products, and the shapes of its operands."""
    size_of = {letter: int(generator.choice(sizes)) for letter in "abcDEf"}
    terms = [[] for _ in range(generator.choice([2, 2, 2, 3]))]
    kept = []
    for letter in generator.permutation(list(size_of))[: generator.integers(2, 7)]:
        owners = generator.permutation(len(terms))[: generator.integers(1, 3)]
        for owner in owners:
            terms[owner].insert(generator.integers(len(terms[owner]) + 1), letter)
        if generator.random() < (0.95 if len(owners) == 1 else 0.3):
            kept.insert(generator.integers(len(kept) + 1), letter)
    shapes = [[1 if generator.random() < 0.04 else size_of[letter] for letter in term] for term in terms]
    if generator.random() < 0.25:
        for term, shape in zip(terms, shapes, strict=True):
            place = generator.integers(len(term) + 1)
            term.insert(place, "...")
            shape[place:place] = [generator.choice([size, 1]) for size in (2, 3)][generator.integers(3) :]
        kept.insert(generator.integers(len(kept) + 1), "...")
    output = f" -> {''.join(kept)}" if generator.random() < 0.85 else ""
    return ", ".join("".join(term) for term in terms) + output, shapes


def test_random_equations_are_exact_on_whole_numbers():
    generator = np.random.default_rng(0)
    lowered = 0
    for _ in range(500):
        equation, shapes = random_equation(generator, [0, *[1, 2, 3, 4, 17] * 5])
        dtype = generator.choice(["float32", "float32", "float64", "int32", "int64"])
        inputs = [generator.integers(-2, 3, shape).astype(dtype) for shape in shapes]
        if np.prod([float(x.size) for x in inputs]) > 1e7:
            continue
        constant = generator.permutation(len(inputs))[: generator.integers(len(inputs))]
        source, feed = einsum_model(equation, inputs, constant, symbolic=generator.random() < 0.5)
        model = tolva.Model(source)
        assert_close(model.run(feed)[0], np.einsum(equation, *inputs, optimize=False), 0)
        lowered += "MatMul" in arithmetic_of(model)
    assert lowered > 150


def test_random_equations_with_narrow_weights(tmp_path):
    generator = np.random.default_rng(1)
    checked = 0
    while checked < 80:
        equation, shapes = random_equation(generator, [1, 3, 8, 19, 45])
        side = int(np.argmax([np.prod(shape) for shape in shapes]))
        if not 4096 <= np.prod(shapes[side]) <= 1e5 or np.prod([np.prod(shape) for shape in shapes]) > 2e7:
            continue
        checked += 1
        weights, error = [("float16", 2e-3), ("bfloat16", 2e-2), ("int8", 2e-2), ("int4:8", 0.2)][checked % 4]
        inputs = [random(*shape, seed=seed) for seed, shape in enumerate(shapes)]
        source, feed = einsum_model(equation, inputs, [side], symbolic=generator.random() < 0.5)
        (result,) = tolva.Model(source, weights=weights).run(feed)
        # Each weight's error is independent of the others', and of about one size.
        squares = [np.ones_like(x) if index == side else x * x for index, x in enumerate(inputs)]
        spread = np.sqrt(np.einsum(equation, *squares))
        assert np.all(np.abs(result - np.einsum(equation, *inputs)) <= 2 * error * spread), equation
        tolva.convert(source, tmp_path / "narrow.tolva", weights=weights)
        assert_close(tolva.Model(tmp_path / "narrow.tolva").run(feed)[0], result, 0)


# Each has its weights as "w", and says how many of their axes stand before the summed ones, and how many
# are summed.
LAYERS = [
    ("bd,do->bo", 1, 0, 1),
    ("bd,od->bo", 1, 1, 1),
    ("od,bsd->bso", 0, 1, 1),
    ("od,bds->bos", 0, 1, 1),
    ("od,d->o", 0, 1, 1),
    ("bsd,dhk->bshk", 1, 0, 1),
    ("bsd,hkd->bhsk", 1, 2, 1),
    ("bsd,hdk->bshk", 1, 1, 1),
    ("bk,dkh->bhd", 1, 1, 1),
    ("bsk,hkd->bshd", 1, 1, 1),
    ("bshk,hkd->bsd", 1, 0, 2),
    ("bksh,dhk->bsd", 1, 1, 2),
    ("bhk,shko->bso", 1, 1, 2),
]


@pytest.mark.parametrize("weights", ["float16", "bfloat16", "int8", "int4"])
@pytest.mark.parametrize(("equation", "side", "before", "summed"), LAYERS)
def test_weights_are_rounded_and_kept_as_a_matmul_s(equation, side, before, summed, weights, tmp_path):
    inputs = operands_of(equation)
    source, feed = einsum_model(equation, inputs, [side])
    model = tolva.Model(source, weights=weights)

    turned = np.moveaxis(inputs[side], range(before, before + summed), range(summed))
    matrix = turned.reshape(np.prod(turned.shape[:summed]), -1)
    plain, identity = node_model("MatMul", [np.eye(len(matrix), dtype=np.float32), matrix], constant=[1])
    matmul = tolva.Model(plain, weights=weights)
    rounded = matmul.run(identity)[0].reshape(turned.shape)
    inputs[side] = np.moveaxis(rounded, range(summed), range(before, before + summed))
    (result,) = model.run(feed)
    assert_close(result, np.einsum(equation, *inputs))
    assert model.plan.weight_bytes <= matmul.plan.weight_bytes + 64

    tolva.convert(source, tmp_path / "narrow.tolva", weights=weights)
    assert (tmp_path / "narrow.tolva").stat().st_size < matrix.nbytes * 0.9
    for copy in (tolva.Model(tmp_path / "narrow.tolva"), pickle.loads(pickle.dumps(model))):
        assert_close(copy.run(feed)[0], result, 0)


def test_weights_whose_summed_axes_lie_apart_are_narrowed_once_they_are_joined():
    x, w = operands_of("bhk,hdk->bd")
    source, feed = einsum_model("bhk,hdk->bd", [x, w], [1])
    matrix = w.transpose(0, 2, 1).reshape(-1, SIZES["d"])
    plain, flat = node_model("MatMul", [x.reshape(len(x), -1), matrix], constant=[1])
    results = [tolva.Model(m, weights="int8").run(f)[0] for m, f in ((source, feed), (plain, flat))]
    assert_close(*results, 0)


def test_a_stack_of_weights_gets_float16():
    x, w = operands_of("bhd,hdo->bho")
    source, feed = einsum_model("bhd,hdo->bho", [x, w], [1])
    model = tolva.Model(source, weights="int8")
    assert_close(model.run(feed)[0], np.einsum("bhd,hdo->bho", x, w.astype(np.float16)))
    assert model.plan.weight_bytes < w.nbytes * 0.6


def test_a_factor_for_each_element_is_no_weight():
    x, w = operands_of("bdo,do->bdo")
    source, feed = einsum_model("bdo,do->bdo", [x, w], [1])
    assert_close(tolva.Model(source, weights="int8").run(feed)[0], x * w, 0)


@pytest.mark.parametrize(
    ("equation", "steps"),
    [
        ("bsd,do->bso", ["MatMul"]),
        ("kd,bdo->bko", ["MatMul"]),
        ("bsd,bdo->bso", ["MatMul"]),
        ("od,d->o", ["MatMul"]),
        ("d,do->o", ["MatMul"]),
        ("bhsd,bhkd->bhsk", ["Transpose", "MatMul"]),
        ("bd,dk,ko->bo", ["MatMul", "MatMul"]),
        ("bd,odk,bk->bo", ["Transpose", "Reshape", "MatMul", "Reshape", "Reshape", "MatMul", "Reshape"]),
        ("bd,bk,dko->bo", ["Einsum", "Reshape", "Reshape", "MatMul"]),
        ("bd,bd->b", ["Einsum"]),
        ("bd,bo->bdo", ["Einsum"]),
        ("dd,do->o", ["Einsum"]),
        ("bd,do->o", ["Einsum"]),
    ],
)
def test_the_steps_of_fed_operands(equation, steps):
    inputs = operands_of(equation)
    model = check_model(*einsum_model(equation, inputs), expected=[np.einsum(equation, *inputs)])
    assert [step.type for step in model.plan.steps] == steps


@pytest.mark.parametrize(
    ("equation", "sizes", "steps"),
    [
        ("bij,bjk->bik", (100, 3, 3, 3), ["MatMul"]),
        ("bij,jk->bik", (100, 3, 3, 3), ["MatMul"]),
        ("ij,bjk->bik", (9, 20, 30, 70), ["MatMul"]),
        ("ij,bjk->bik", (9, 20, 30, 5), ["Transpose", "Transpose", "FusedMatMul", "Transpose"]),
    ],
)
def test_no_stack_of_thin_matrices_is_made(equation, sizes, steps):
    inputs = operands_of(equation, dict(zip("bijk", sizes, strict=True)))
    model = check_model(*einsum_model(equation, inputs), expected=[np.einsum(equation, *inputs)])
    assert [step.type for step in model.plan.steps] == steps


def test_a_summed_size_may_turn_out_to_broadcast():
    x, w = operands_of("bd,do->bo")
    model = tolva.Model(einsum_model("bd,do->bo", [x, w], [1], symbolic=True)[0])
    assert_close(model.run({"x0": x})[0], x @ w)
    assert arithmetic_of(model) == ["MatMul"]
    assert_close(model.run({"x0": x[:, :1]})[0], x[:, :1] * w.sum(0))
    with pytest.raises(tolva.ShapeError, match="equation 'bd,do->bo'"):
        model.run({"x0": x[:, :2]})


@pytest.mark.parametrize("chosen", [[True, False], [False, False]])
def test_a_size_that_data_decides(chosen):
    x, w = operands_of("bsd,dhk->bshk")
    text = 't = Compress<axis=0>(x, c)  y = Einsum<equation="bsd,dhk->bshk">(t, w)'
    expected = [np.einsum("bsd,dhk->bshk", x[chosen], w)]
    steps = steps_of(text, {"x": x, "c": np.array(chosen)}, {"w": w}, expected=expected)
    assert arithmetic(steps) == ["Compress", "MatMul"]


@pytest.mark.parametrize("equation", ["bsd,od->bso", "bsd,dhk->bshk", "bshk,hkd->bsd", "bsd,do->sbo"])
def test_a_bias_a_residual_and_an_activation_are_fused(equation):
    x, w = operands_of(equation)
    shape = np.einsum(equation, x, w).shape
    text = f'p = Einsum<equation="{equation}">(x, w)  q = Add(p, bias)  s = Add(q, r)  y = Relu(s)'
    steps = steps_of(text, {"x": x, "r": random(*shape)}, {"w": w, "bias": random(*shape[2:])})
    assert arithmetic(steps) == ["FusedMatMul"]


@pytest.mark.parametrize("shape", [(4, 1), (4,), (4, 1, 4), (4, 4, 1), (1, 1, 1, 4, 4)])
def test_a_constant_that_is_not_one_for_each_channel_is_no_bias(shape):
    text = 'p = Einsum<equation="bsd,dhk->bshk">(x, w)  y = Add(p, c)'
    steps = steps_of(text, {"x": random(2, 4, 9)}, {"w": random(9, 4, 4), "c": random(*shape)})
    assert arithmetic(steps) == ["MatMul", "Add"]


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("scores", "mixing"),
    [
        ("bhqd,bhkd->bhqk", "bhqk,bhkd->bhqd"),
        ("bqhd,bkhd->bhqk", "bhqk,bkhd->bqhd"),
        ("bqd,bkd->bqk", "bqk,bkd->bqd"),
        ("bhqd,bkd->bhqk", "bhqk,bkd->bhqd"),
        ("bqhgd,bkhd->bhgqk", "bhgqk,bkhd->bqhgd"),
    ],
)
def test_attention_is_fused(scores, mixing, symbolic):
    q, k = operands_of(scores, {"b": 2, "h": 3, "g": 2, "q": 17, "k": 9, "d": 8})
    feed = {"q": q, "k": k, "v": random(*k.shape, seed=2)}
    terms = scores.split("->")[0].split(",")
    shapes = dict(zip(feed, map(list, [*terms, terms[1]]), strict=True)) if symbolic else None
    text = f"""s = Einsum<equation="{scores}">(q, k)  t = Mul(s, scale)  m = Add(t, mask)  p = Softmax(m)
               y = Einsum<equation="{mixing}">(p, v)"""
    steps = steps_of(text, feed, floats(scale=0.3, mask=random(17, 9)), shapes=shapes)
    assert arithmetic(steps) == ["FusedAttention"]


@pytest.mark.parametrize("weights", [None, "float16", "int8"])
@pytest.mark.parametrize("layout", ["dhk", "hdk"])
def test_a_block_of_attention_has_three_steps(layout, weights):
    x, w = operands_of(f"bsd,{layout}")
    constants = {f"w{name}": random(*w.shape, seed=seed) / 9 for seed, name in enumerate("qkv")}
    constants |= {"bias": random(3, 21), "wo": random(3, 21, 80) / 8}
    text = "".join(
        f'p{name} = Einsum<equation="bsd,{layout}->bshk">(x, w{name})  {name} = Add(p{name}, bias)  '
        for name in "qkv"
    )
    text += """s = Einsum<equation="bqhd,bkhd->bhqk">(q, k)  p = Softmax(s)
               m = Einsum<equation="bhqk,bkhd->bqhd">(p, v)
               o = Einsum<equation="bshk,hkd->bsd">(m, wo)  y = Add(o, x)"""
    source = parse_model(text, {"x": x}, constants=constants)
    model = tolva.Model(source, weights=weights)
    assert arithmetic_of(model) == ["FusedMatMul", "FusedAttention", "FusedMatMul"]
    unfused = tolva.Model(source, weights=weights, optimize=False)
    assert_close(model.run({"x": x})[0], unfused.run({"x": x})[0], 1e-4)


def named_layer(equation):
    inputs = operands_of(equation)
    source, feed = einsum_model(equation, inputs, range(1, len(inputs)))
    source.graph.node[0].name = "layer"
    source.graph.node.append(onnx.helper.make_node("Relu", ["y0"], ["z"], "relu"))
    source.graph.output[0].name = "z"
    return source, feed, np.einsum(equation, *inputs)


@pytest.mark.parametrize("rule", ["layer", "type:Einsum"])
@pytest.mark.parametrize("equation", ["bsd,dhk->bshk", "bd,dk,ko->bo"])
def test_a_precision_rule_reaches_the_products(equation, rule):
    source, feed, expected = named_layer(equation)
    model = tolva.Model(source, precision={rule: "bfloat16"})
    assert_close(model.run(feed)[0], np.maximum(expected, 0), 2e-2)
    products = [step for step in model.plan.steps if "MatMul" in step.type]
    assert [str(step.dtype) for step in products] == ["bfloat16"] * equation.count(",")


def test_the_user_s_node_and_its_result_keep_their_names(tmp_path):
    source, feed, expected = named_layer("bsd,dhk->bshk")
    model = tolva.Model(source, weights="float16")
    seen = []
    model.run(feed, after=lambda inputs, outputs, step: seen.append(step))
    assert [step.nodes for step in seen if step.type == "FusedMatMul"] == [("layer", "relu")]
    assert_close(model.run(feed, outputs=["y0"])[0], expected, 1e-3)
    tolva.convert(source, tmp_path / "saved.tolva", weights="int8")
    tolva.load(tmp_path / "saved.tolva").save(tmp_path / "saved.onnx")
    written = onnx.load(tmp_path / "saved.onnx").graph.node
    assert [node.op_type for node in written] == ["DequantizeLinear", "Einsum", "Relu"]


def test_opencl_takes_the_product():
    require_opencl()
    source, feed, expected = named_layer("bsd,hdk->bshk")
    model = tolva.Model(source, tolva.Context([tolva.OpenCL()], strict=True))
    assert_close(model.run(feed)[0], np.maximum(expected, 0))
