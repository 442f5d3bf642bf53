"""One small decoder in each of the forms that exporters write, and the same in NumPy without a cache."""

from dataclasses import dataclass

import numpy as np

import tolva
from tests.support import random
from tolva import ops

VOCABULARY, WIDTH, POSITIONS, LAYERS = 50, 12, 400, 2
PARTS = ("key", "value")


@dataclass(frozen=True)
class Form:
    attention: str = "standard"  # or "spelled", "grouped" or "packed"
    heads: int = 4
    shared: int = 2
    depth: int = 16
    window: int | None = None
    softcap: float = 0.0
    sinks: bool = False
    positions: str = "input"  # or "past", or "rotary" within the attention
    slope: float = 0.0  # of a bias that grows with the distance
    recurrent: bool = False  # It also carries the sum of its inputs.
    encoder: bool = False
    value_gain: float = 1.0
    integers: str = "int64"
    floats: str = "float32"  # of attention and its cache
    quirk: str | None = None  # one of those that `Builder.embedded` and `visible_keys` know

    def weights(self, layer):
        widths = (self.heads, self.shared, self.shared)
        query, key, value = (
            random(WIDTH, count * self.depth, seed=10 * layer + seed) / 3 for seed, count in enumerate(widths)
        )
        out = random(self.heads * self.depth, WIDTH, seed=10 * layer + 3) / (self.heads * self.depth) ** 0.5
        return query, key, value * np.float32(self.value_gain), out / np.float32(self.value_gain)

    @property
    def angles(self):
        return np.arange(POSITIONS)[:, None] * 0.7 ** np.arange(self.depth // 2)


TOKENS, PLACES = random(VOCABULARY, WIDTH, seed=90), random(POSITIONS, WIDTH, seed=91)
HEAD, CROSS = random(WIDTH, VOCABULARY, seed=92), random(WIDTH, WIDTH, seed=93) / 3
LONG, LONG_SHIFT = 20, random(WIDTH, seed=94)


def rotated(form, x):
    cos, sin = np.cos(form.angles[: x.shape[1]]), np.sin(form.angles[: x.shape[1]])
    a, b = np.split(x, 2, axis=-1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def visible_keys(form, queries, keys):
    """For a column and a row of places, as arrays or as nodes."""
    visible = (queries - keys >= 0) & (queries - keys < (form.window or POSITIONS))
    if form.quirk == "sees all":
        return visible | (queries < keys)
    if form.quirk == "first keys stay":
        return visible | ((keys < 2) & (queries >= keys))
    return visible & (keys >= queries - queries % 8) if form.quirk == "blocks" else visible


def expected_logits(form, tokens, encoded=None):
    """For every position."""
    count = len(tokens)
    x = np.float64(TOKENS[tokens]) + (PLACES[:count] if form.positions != "rotary" else 0)
    if form.quirk in ("long by mask", "long by positions"):
        x = x + LONG_SHIFT * (count > LONG)
    x = x + PLACES[:count] if form.quirk in ("counts too", "cut table") else x
    x = x + x.cumsum(axis=0) / 10 if form.recurrent else x
    distance = np.arange(count)[:, None] - np.arange(count)
    for layer in range(LAYERS):
        *projections, out = form.weights(layer)
        q, k, v = ((x @ w).reshape(count, -1, form.depth).transpose(1, 0, 2) for w in projections)
        q, k = (rotated(form, q), rotated(form, k)) if form.positions == "rotary" else (q, k)
        k, v = (np.repeat(each, form.heads // form.shared, axis=0) for each in (k, v))
        scores = q @ k.transpose(0, 2, 1) / form.depth**0.5
        scores = np.tanh(scores / form.softcap) * form.softcap if form.softcap else scores
        weights = np.exp(scores - form.slope * abs(distance))
        weights *= visible_keys(form, np.arange(count)[:, None], np.arange(count))
        totals = weights.sum(-1, keepdims=True) + form.sinks * np.exp(np.arange(form.heads))[:, None, None]
        x = x + (weights / totals @ v).transpose(1, 0, 2).reshape(count, -1) @ out
    return (x + (encoded[0] @ CROSS).mean(axis=0) if form.encoder else x) @ HEAD


class Builder:
    def __init__(self, form):
        self.form = form
        self.ids = ops.Data("input_ids", ["batch", "new"], form.integers)
        self.mask = ops.Data("attention_mask", ["batch", "total"], form.integers)
        self.positions = ops.Data("position_ids", ["batch", "new"], form.integers)
        self.encoded = ops.Data("encoder_hidden_states", ["batch", "source", WIDTH])
        cache = ["batch", form.shared, "past", form.depth]
        self.pasts = {
            f"{layer}.{part}": ops.Data(f"past_key_values.{layer}.{part}", cache, form.floats)
            for layer in range(LAYERS)
            for part in PARTS
        }
        if form.recurrent:
            self.pasts["0.sum"] = ops.Data("past_key_values.0.sum", ["batch", 1, WIDTH])
        if form.encoder:
            self.pasts["0.encoder"] = ops.Data("past_key_values.0.encoder", ["batch", "source", WIDTH])

    def inputs(self, has_past=True):
        form = self.form
        optional = {
            self.mask: form.attention != "standard",
            self.positions: form.positions == "input",
            self.encoded: form.encoder,
        }
        pasts = self.pasts.values() if has_past else ()
        return [self.ids, *(node for node, is_taken in optional.items() if is_taken), *pasts]

    def spelled(self, q, k, v, pasts, start):
        form = self.form
        q, k, v = (
            ops.Transpose(ops.Reshape(each, [0, 0, -1, form.depth]), perm=[0, 2, 1, 3]) for each in (q, k, v)
        )
        if pasts:
            k, v = (ops.Concat(past, new, axis=2) for past, new in zip(pasts, (k, v), strict=True))
        end = start + ops.Shape(self.ids)[1]
        queries, keys = ops.Range(start, end, 1)[:, None], ops.Range(0, end, 1)
        distance = queries - keys
        visible = visible_keys(form, queries, keys) & self.mask.astype("bool")[:, None, None, :]
        scores = q @ ops.Transpose(k, perm=[0, 1, 3, 2]) / form.depth**0.5
        scores = ops.Where(visible, scores + distance.astype("float32") * -form.slope, np.float32(-1e30))
        mixed = ops.Transpose(ops.Softmax(scores) @ v, perm=[0, 2, 1, 3])
        return ops.Reshape(mixed, [0, 0, -1]), k, v

    def grouped(self, q, k, v, pasts):
        form = self.form
        rotates = form.positions == "rotary"
        node = ops.of_domain("com.microsoft").GroupQueryAttention(
            *((ops.Concat(q, k, v, axis=2), None, None) if form.attention == "packed" else (q, k, v)),
            *pasts,
            (ops.ReduceSum(self.mask, [1], keepdims=0) - 1).astype("int32"),
            ops.Shape(self.mask)[1].astype("int32"),
            *(each(form.angles).astype(form.floats) if rotates else None for each in (np.cos, np.sin)),
            head_sink=np.arange(form.heads, dtype=np.float32) if form.sinks else None,
            num_heads=form.heads,
            kv_num_heads=form.shared,
            do_rotary=int(rotates),
            local_window_size=form.window or -1,
            softcap=form.softcap,
        )
        return node.outputs[:3]

    def standard(self, q, k, v, pasts):
        form = self.form
        window = form.window - 1 if form.window else -1
        options = {"q_num_heads": form.heads, "kv_num_heads": form.shared, "softcap": form.softcap}
        options |= {"is_causal": int(form.quirk != "sees all"), "left_window_size": window}
        return ops.Attention(q, k, v, None, *pasts, **options).outputs[:3]

    def embedded(self, start):
        form, x = self.form, ops.Gather(TOKENS, self.ids)
        end = start + ops.Shape(self.ids)[1]
        counted = ops.Range(start, end, 1)
        if form.positions != "rotary":
            x = x + ops.Gather(PLACES, self.positions if form.positions == "input" else counted)
        if form.quirk == "counts too":
            return x + ops.Gather(PLACES, counted)
        if form.quirk == "cut table":
            return x + ops.Gather(ops.Slice(PLACES, [0], ops.Unsqueeze(end, [0]), [0]), self.positions)
        if form.quirk == "long by positions":
            return x + ops.Where(
                ops.ReduceMax(self.positions, keepdims=0) >= LONG, LONG_SHIFT, 0 * LONG_SHIFT
            )
        if form.quirk == "long by mask":
            long, short = (tolva.Graph("shift", [], [ops.Const(gain * LONG_SHIFT)]) for gain in (1, 0))
            return x + ops.If(ops.Shape(self.mask)[1] > LONG, then_branch=long, else_branch=short)
        return x

    def outputs(self, has_past=True):
        form, presents = self.form, {}
        start = ops.Shape(self.pasts["0.key"])[2] if has_past else ops.Const(np.int64(0))
        x = self.embedded(start)
        if form.recurrent:
            sums = ops.CumSum(x, 1) + self.pasts["0.sum"]
            x, presents["0.sum"] = x + sums / 10, sums[:, -1:]
        for layer in range(LAYERS):
            *projections, out = form.weights(layer)
            operands = [(x @ w).astype(form.floats) for w in projections]
            pasts = [self.pasts[f"{layer}.{part}"] for part in PARTS] if has_past else []
            if form.attention == "spelled":
                results = self.spelled(*operands, pasts, start)
            else:
                results = (self.standard if form.attention == "standard" else self.grouped)(*operands, pasts)
            mixed, presents[f"{layer}.key"], presents[f"{layer}.value"] = results
            if form.quirk == "keeps other keys":
                halved = ops.Transpose(
                    ops.Reshape(operands[1] / 2, [0, 0, -1, form.depth]), perm=[0, 2, 1, 3]
                )
                presents[f"{layer}.key"] = ops.Concat(pasts[0], halved, axis=2)
            x = x + mixed.astype("float32") @ out
        if form.encoder:
            cross = self.pasts["0.encoder"] if has_past else self.encoded @ CROSS
            x, presents["0.encoder"] = x + ops.ReduceMean(cross, [1]), ops.Identity(cross)
        return {"logits": x @ HEAD} | {f"present.{name}": value for name, value in presents.items()}


def decoder(form, has_past=True):
    builder = Builder(form)
    return tolva.Graph("decoder", builder.inputs(has_past), builder.outputs(has_past))


def merged(form):
    builder = Builder(form)
    branch = ops.Data("use_cache_branch", [1], "bool")
    later, first = builder.outputs(True), builder.outputs(False)
    bodies = [tolva.Graph("branch", [], list(each.values())) for each in (later, first)]
    choice = ops.If(branch, then_branch=bodies[0], else_branch=bodies[1])
    return tolva.Graph("merged", [*builder.inputs(), branch], dict(zip(later, choice.outputs, strict=True)))
