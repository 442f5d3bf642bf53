import os
import signal
import threading
from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster

import tolva
from tests.support import random
from tolva import ops
from tolva.dask import predict

ROWS = random(23, 8)


@pytest.fixture(autouse=True)
def no_other_registrations(monkeypatch):
    monkeypatch.setattr("tolva._custom.registry._registrations", [])
    yield
    for name in ("com.acme::Twice", "Relu"):
        tolva.unregister(name)


@pytest.fixture(scope="module")
def client():
    settings = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        LocalCluster(n_workers=2, threads_per_worker=2, processes=True, **settings) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def layer(batch="batch"):
    x = ops.Data("x", [batch, 8])
    return tolva.Model(tolva.Graph("layer", [x], [ops.Relu(ops.MatMul(x, random(8, 3), name="product"))]))


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("chunks", [(5, 8), (23, 3), ((0, 20, 0, 3), (8,))])
@pytest.mark.parametrize(("batch", "batch_size"), [("batch", None), ("batch", 2), (1, None), (4, None)])
def test_any_chunks_give_the_models_rows(chunks, batch, batch_size):
    result = predict(layer(batch), da.from_array(ROWS, chunks), batch_size=batch_size)
    assert (result.shape, result.dtype) == ((23, 3), np.float32)
    assert_same(result.compute(), layer()(ROWS))
    assert_same(result[7:9, 1].compute(), layer()(ROWS)[7:9, 1])


def test_rows_that_are_not_counted_yet():
    rows = da.from_array(ROWS, (5, 8))
    assert_same(predict(layer(), rows[rows[:, 0] > 0]).compute(), layer()(ROWS[ROWS[:, 0] > 0]))


def test_named_inputs_and_outputs():
    a, b, scale = ops.Data("a", ["n", 8]), ops.Data("b", ["n"], "int64"), ops.Data("scale", [8])
    graph = tolva.Graph("net", [a, b, scale], {"scaled": (a * scale)[:, None], "next": b + 1})
    feed = {"a": da.from_array(ROWS, (5, 4)), "b": da.arange(23, chunks=7), "scale": ROWS[0]}
    result = predict(graph, feed)
    scaled, following = dask.compute(result["scaled"], result[1])
    assert_same(scaled, (ROWS * ROWS[0])[:, None])
    assert_same(following, np.arange(1, 24))
    other = predict(graph, feed | {"scale": ROWS[1]}, outputs=["scaled"])
    assert_same((other - result["scaled"]).compute(), (ROWS * ROWS[1] - ROWS * ROWS[0])[:, None])
    with pytest.raises(tolva.InputError, match="as many rows"):
        predict(graph, feed | {"b": da.arange(22)})


def test_mistakes_raise_before_anything_is_computed():
    rows = da.from_array(ROWS, 5)
    with pytest.raises(tolva.InputError, match="expected shape"):
        predict(layer(), rows[:, :7])
    with pytest.raises(tolva.InputError, match="no input is a Dask array"):
        predict(layer(), {"x": ROWS})
    with pytest.raises(tolva.ConfigError, match="takes 4 rows"):
        predict(layer(4), rows, batch_size=3)
    x = ops.Data("x", ["n", 8])
    with pytest.raises(tolva.ShapeError, match="cannot be joined"):
        predict(tolva.Graph("sum", [x], [ops.ReduceSum(x, [0])]), rows)


def test_rows_of_other_shapes_are_an_error():
    x = ops.Data("x", ["n", 8])
    with pytest.raises(tolva.ShapeError, match="rows of one shape"):
        predict(tolva.Graph("pairs", [x], [x @ ops.Transpose(x)]), da.from_array(ROWS, 5)).compute()


def test_only_the_models_own_operators_must_pickle():
    lock = threading.Lock()
    twice = tolva.register_op("Twice", "com.acme")
    tolva.kernel(twice)(lambda x: lock and x * 2)
    assert_same(predict(layer(), ROWS).compute(), layer()(ROWS))
    x = ops.Data("x", ["n", 8])
    with pytest.raises(tolva.ConfigError, match="cannot be sent"):
        predict(tolva.Graph("net", [x], [twice(x)]), ROWS)


def test_kernels_are_those_of_the_call_and_later_ones_stay_in_force():
    expected = layer()(ROWS)
    tolva.kernel("Relu")(lambda x: np.maximum(x, 0) + 2)
    result = predict(layer(), ROWS)
    tolva.kernel("Relu")(lambda x: np.maximum(x, 0) + 3)
    assert_same(result.compute(), expected + 2)
    assert_same(layer()(ROWS), expected + 3)


def test_several_outputs_take_one_run_of_each_chunk(tmp_path):
    twice = tolva.register_op("Twice", "com.acme")

    @tolva.kernel(twice)
    def double(x):
        with open(tmp_path / "runs", "a") as runs:
            print(len(x), file=runs)
        return x * 2

    x = ops.Data("x", ["n", 8])
    doubled = twice(x)
    dask.compute(*predict(tolva.Graph("net", [x], [doubled, -doubled]), da.from_array(ROWS, (10, 8))))
    assert sorted(map(int, (tmp_path / "runs").read_text().split())) == [2, 3, 10, 10]


def built_models(client):
    return client.run(lambda: {id(model): model.context.threads for model in tolva.dask._built.values()})


@pytest.mark.parametrize(("chunks", "threads", "expected"), [(1, None, 1), (23, None, 2), (1, 3, 3)])
def test_a_worker_builds_once_and_keeps_to_its_threads(client, chunks, threads, expected):
    client.run(lambda: tolva.dask._built.clear())
    model, seen = layer(), set()
    for _ in range(2):
        result = predict(model, da.from_array(ROWS, (chunks, 8)), threads=threads)
        assert_same(client.compute(result).result(), model(ROWS))
        seen |= {(worker, *item) for worker, built in built_models(client).items() for item in built.items()}
    assert set(Counter(worker for worker, _, _ in seen).values()) == {1}
    assert {count for _, _, count in seen} == {expected}


def test_a_replaced_kernel_does_not_outlast_its_model_in_a_worker(client):
    rows, expected = da.from_array(ROWS, (2, 8)), layer()(ROWS)
    tolva.kernel("Relu")(lambda x: np.maximum(x, 0) + 1)
    assert_same(client.compute(predict(layer(), rows)).result(), expected + 1)
    tolva.unregister("Relu")
    client.run(lambda: tolva.dask._built.clear())
    assert_same(client.compute(predict(layer(), rows)).result(), expected)


def test_custom_operators_reach_the_workers_and_survive_a_death(client, tmp_path):
    twice = tolva.register_op("Twice", "com.acme")
    fatal, note = ROWS[12, 0], tmp_path / "killed"

    @tolva.kernel(twice)
    def double(x):
        if x[0, 0] == fatal and not note.exists():
            note.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return x * 2

    workers = set(client.run(os.getpid).values())
    x = ops.Data("x", ["n", 8])
    graph = tolva.Graph("net", [x], [-ops.Add(twice(x), 1, name="inner")])
    result = predict(graph, da.from_array(ROWS, (1, 8)), outputs=["inner"])
    assert_same(client.compute(result).result(), ROWS * 2 + 1)
    assert len(workers) == 2
    assert int(note.read_text()) in workers
