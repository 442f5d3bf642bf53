"""However a decoder was exported, and wherever its cache lies, each sequence gets its own logits."""

from dataclasses import replace

import numpy as np
import pytest

import tolva
from tests.generate.exported_forms import POSITIONS, VOCABULARY, WIDTH, Form, decoder, expected_logits, merged
from tests.support import random
from tolva import _core

SPELLED = Form("spelled", heads=2)
PAGED = {
    "standard": Form(),
    "one query for each key": Form(heads=2, depth=10),
    "three queries, deep": Form(heads=3, shared=1, depth=80),
    "seven queries, shallow": Form(heads=7, shared=1, depth=3),
    "nine queries": Form(heads=9, shared=1, depth=24),
    "window and soft cap": Form(window=40, softcap=2.0),
    "spelled": SPELLED,
    "spelled with a bias and a window": replace(SPELLED, slope=0.1, window=50),
    "positions from the past": replace(SPELLED, positions="past"),
    "a table that is cut to the length": replace(SPELLED, quirk="cut table"),
    "int32": replace(SPELLED, integers="int32"),
    "grouped": Form("grouped", positions="rotary"),
    "packed with sinks and a window": Form("packed", positions="rotary", sinks=True, window=5, softcap=3.0),
}
RECURRENT = Form(recurrent=True)
LENGTHS = (1, 5, 31, 64, 290)


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=count).tolist()


def generator(graph, first=None, threads=2, model_options=None, **options):
    context = tolva.Context(threads=threads)
    model, first = (
        each and tolva.Model(each, context, **model_options or {})._native for each in (graph, first)
    )
    return _core.Generator(model, first=first, **options)


class Run:
    """Draws some tokens after each prompt, and keeps the logits and the shapes of attention's queries."""

    def __init__(self, using, prompts, count=4, inputs=None, **request):
        self.prompts, self.inputs = prompts, inputs or [None] * len(prompts)
        self.seen = [{} for _ in prompts]
        self.steps = []
        self.replies = [
            using.start(
                prompt,
                max_tokens=count,
                inputs=None if encoded is None else {"encoder_hidden_states": encoded},
                on_logits=lambda so_far, logits, seen=seen: seen.update({tuple(so_far): logits.copy()}),
                **request or {"temperature": 2.0, "seed": 1},
            )
            for prompt, seen, encoded in zip(prompts, self.seen, self.inputs, strict=True)
        ]
        using.advance(self.replies, 0, None, self.note)

    def note(self, inputs, outputs, step):
        self.steps.append((step.type, outputs[0].shape))

    def shapes(self, kind):
        return [shape for each, shape in self.steps if each == kind]

    def error(self, form, normalize=lambda logits: logits):
        errors = []
        for seen, encoded in zip(self.seen, self.inputs, strict=True):
            assert seen
            for so_far, logits in seen.items():
                wanted = normalize(expected_logits(form, list(so_far), encoded)[-1])
                errors.append(np.linalg.norm(logits - wanted) / np.linalg.norm(wanted))
        return np.max(errors)


@pytest.mark.parametrize("chunk", [7, 100])
@pytest.mark.parametrize("name", PAGED)
def test_sequences_of_any_lengths_share_runs_without_padding(name, chunk):
    form = PAGED[name]
    run = Run(generator(decoder(form), chunk=chunk), [tokens(length, length) for length in LENGTHS])
    assert run.error(form) < 2e-5
    batches = {shape[0] for shape in run.shapes("PagedAttention")}
    assert batches == ({1} if form.positions == "past" else {1, len(LENGTHS)})


def test_a_model_that_counts_its_own_positions_batches_equal_lengths():
    form = PAGED["positions from the past"]
    run = Run(generator(decoder(form)), [tokens(9, 1), tokens(20), tokens(9, 2)])
    assert run.error(form) < 2e-5
    assert {shape[0] for shape in run.shapes("PagedAttention")} == {1, 2}


@pytest.mark.parametrize("quirk", ["counts too", "first keys stay", "blocks"])
def test_a_model_that_would_count_the_padding_gets_none(quirk):
    form = replace(SPELLED, quirk=quirk, window=9)
    run = Run(generator(decoder(form), chunk=7), [tokens(12, 1), tokens(31), tokens(12, 2)])
    assert run.error(form) < 2e-5
    assert {shape[0] for shape in run.shapes("PagedAttention")} == {1, 2}


@pytest.mark.parametrize("quirk", ["long by mask", "long by positions"])
@pytest.mark.parametrize(("form", "optimize"), [(SPELLED, True), (SPELLED, False), (Form("grouped"), True)])
def test_a_choice_by_the_length_is_made_for_each_whole_prompt(form, optimize, quirk):
    form = replace(form, quirk=quirk)
    using = generator(decoder(form), model_options={"optimize": optimize}, chunk=7)
    run = Run(using, [tokens(9), tokens(40), tokens(5)])
    assert run.error(form) < 2e-5
    assert bool(run.shapes("PagedAttention")) == optimize


@pytest.mark.parametrize("chunk", [7, 100])
@pytest.mark.parametrize(("form", "optimize"), [(Form(), True), (SPELLED, True), (SPELLED, False)])
def test_a_prompt_whose_tokens_see_later_ones_is_read_whole(form, optimize, chunk):
    form = replace(form, quirk="sees all")
    using = generator(decoder(form), model_options={"optimize": optimize}, chunk=chunk)
    run = Run(using, [tokens(9), tokens(40), tokens(5)], count=1)
    assert run.error(form) < 2e-5


def test_the_past_is_the_models_own_present():
    graph, prompt = decoder(replace(SPELLED, quirk="keeps other keys")), tokens(9)
    run = Run(generator(graph), [prompt], count=2)
    model, text = tolva.Model(graph), np.array([prompt + run.replies[0].tokens()])
    state = model.stateful()
    for first, end in ((0, 9), (9, 10)):
        feed = {
            "input_ids": text[:, first:end],
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": np.arange(first, end)[None],
        }
        wanted = state.run(feed)["logits"][0, -1]
        np.testing.assert_allclose(run.seen[0][tuple(text[0, :end])], wanted, atol=1e-4)


@pytest.mark.parametrize("optimize", [True, False])
def test_a_hook_can_read_every_input(optimize):
    using = generator(decoder(Form(positions="past")), model_options={"optimize": optimize})
    seen = []
    reply = using.start(tokens(390), max_tokens=2)
    using.advance([reply], 0, lambda inputs, *_: seen.extend(np.array(x) for x in inputs if x is not None))
    pasts = [x for x in seen if x.shape == (1, 2, 390, 16)]
    assert bool(pasts) != optimize
    assert all(np.isfinite(x).all() and x.all() for x in pasts)


def test_branches_may_run_in_parallel():
    model = tolva.Model(decoder(SPELLED), tolva.Context(threads=2, parallel=True))
    using, prompts = _core.Generator(model._native), [tokens(3), tokens(70, 1)]
    replies = [using.start(prompt, max_tokens=5) for prompt in prompts]
    using.advance(replies)
    for prompt, reply in zip(prompts, replies, strict=True):
        wanted = expected_logits(SPELLED, prompt + reply.tokens()).argmax(axis=1)
        assert reply.tokens() == wanted[len(prompt) - 1 : -1].tolist()


@pytest.mark.parametrize(
    ("cache", "least", "most"), [("float16", 2e-5, 2e-3), ("bfloat16", 2e-4, 2e-2), ("int8", 2e-4, 3e-2)]
)
@pytest.mark.parametrize("name", ["standard", "three queries, deep", "seven queries, shallow", "spelled"])
def test_a_narrow_cache_rounds_only_as_its_type_does(name, cache, least, most):
    run = Run(generator(decoder(PAGED[name]), cache=cache, chunk=100), [tokens(3), tokens(150, 1)])
    assert least < run.error(PAGED[name]) < most


@pytest.mark.parametrize("name", ["standard", "grouped"])
def test_an_export_in_float16_has_pages_too(name):
    form = replace(PAGED[name], floats="float16")
    run = Run(generator(decoder(form)), [tokens(3), tokens(70, 1)])
    assert run.error(form) < 4e-3
    assert {shape[0] for shape in run.shapes("PagedAttention")} == {1, 2}


def test_rotation_ends_with_its_table():
    form = PAGED["grouped"]
    using = generator(decoder(form))
    assert Run(using, [tokens(POSITIONS - 1)], count=2).error(form) < 2e-5
    with pytest.raises(tolva.RunError, match=f"position {POSITIONS} is outside cos_cache"):
        Run(using, [tokens(POSITIONS - 1)], count=3)


def test_values_beyond_float16_fit_its_cache():
    form = Form(value_gain=1e7)
    assert Run(generator(decoder(form), cache="float16"), [tokens(40)]).error(form) < 2e-3


def test_the_cache_is_narrow_by_default_only_beside_integer_weights():
    graph = decoder(Form(heads=8, shared=8, depth=64))

    def logits(weights, cache):
        run = Run(generator(graph, model_options={"weights": weights}, cache=cache), [tokens(9)])
        return np.stack(list(run.seen[0].values())).tobytes()

    assert logits(None, None) == logits(None, "float32") != logits(None, "float16")
    assert logits("int8", None) == logits("int8", "float16") != logits("int8", "float32")


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "int8"])
@pytest.mark.parametrize("name", ["standard", "spelled", "grouped"])
def test_pages_serve_every_precision(name, precision):
    run = Run(
        generator(decoder(PAGED[name]), model_options={"precision": precision}), [tokens(3), tokens(70)]
    )
    assert run.error(PAGED[name]) < 0.08
    assert run.shapes("PagedAttention")


def test_results_do_not_depend_on_the_threads():
    runs = [Run(generator(decoder(Form()), threads=threads), [tokens(390)]) for threads in (1, 3)]
    np.testing.assert_array_equal(*(list(run.seen[0].values()) for run in runs))


def test_a_prompt_runs_in_chunks_and_gives_only_its_last_logits():
    run = Run(generator(decoder(Form()), chunk=100), [tokens(250)], count=1)
    assert [shape[1] for shape in run.shapes("PagedAttention")] == [100, 100, 100, 100, 50, 50]
    assert {shape for _, shape in run.steps if shape[-1:] == (VOCABULARY,)} == {(1, 1, VOCABULARY)}


@pytest.mark.parametrize("form", [Form(), SPELLED, Form(window=20), RECURRENT], ids=range(4))
@pytest.mark.parametrize("shared", [32, 45, 69])
def test_sequences_that_share_a_prefix_leave_each_other_alone(form, shared):
    using, text = generator(decoder(form)), tokens(70)
    Run(using, [text])
    run = Run(using, [text[:shared] + tokens(count, count) for count in (2, 30)] + [[*text, 1]])
    assert run.error(form) < 2e-5
    assert run.replies[0].reused >= (0 if form.recurrent else shared)


@pytest.mark.parametrize("form", [Form(), SPELLED, RECURRENT], ids=range(3))
def test_beams_fork_across_the_end_of_a_page(form):
    run = Run(generator(decoder(form)), [tokens(28)], count=8, beams=4)
    assert run.error(form, lambda logits: logits - np.logaddexp.reduce(logits)) < 2e-5


@pytest.mark.parametrize(("form", "options"), [(RECURRENT, {}), (SPELLED, {"optimize": False})], ids=range(2))
def test_a_model_that_cannot_use_pages_gives_each_sequence_a_state(form, options):
    run = Run(generator(decoder(form), model_options=options, chunk=16), [tokens(3), tokens(40, 1)])
    assert run.error(form) < 2e-5
    assert not run.shapes("PagedAttention")
    with pytest.raises(tolva.UnsupportedError, match="cache of this model cannot be kept in int8"):
        generator(decoder(form), model_options=options, cache="int8")


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("is_merged", [True, False])
def test_an_encoders_results_stay_with_their_sequence(is_merged, optimize):
    form = replace(SPELLED, positions="past", encoder=True)
    graphs = (merged(form),) if is_merged else (decoder(form), decoder(form, has_past=False))
    using = generator(*graphs, model_options={"optimize": optimize})
    encoded = [random(1, length, WIDTH, seed=seed) for seed, length in enumerate((6, 9, 6))]
    run = Run(using, [tokens(3)] * 3, count=40, inputs=encoded)
    assert run.error(form) < 2e-5
    assert {shape[0] for shape in run.shapes("PagedAttention")} == ({1, 2} if optimize else set())
    with pytest.raises(tolva.InputError, match="needs input 'encoder_hidden_states'"):
        Run(using, [tokens(3)])


@pytest.mark.parametrize("form", [Form(), RECURRENT], ids=range(2))
@pytest.mark.parametrize("steps", [3, 40, 90])
def test_a_failed_run_leaves_its_sequences_as_they_were(form, steps):
    using, prompts = generator(decoder(form), chunk=16), [tokens(30), tokens(5, 1)]
    replies = [using.start(prompt, max_tokens=9) for prompt in prompts]
    left = iter(range(steps, -1, -1))
    with pytest.raises(tolva.Stopped):
        using.advance(replies, 0, None, lambda *_: next(left) > 0)
    using.advance(replies)
    for prompt, reply in zip(prompts, replies, strict=True):
        wanted = expected_logits(form, prompt + reply.tokens()).argmax(axis=1)
        assert reply.tokens() == wanted[len(prompt) - 1 : -1].tolist()


def test_a_model_that_is_no_decoder_is_refused_by_name():
    x = tolva.ops.Data("x", [1])
    with pytest.raises(tolva.Error, match="a decoder needs a cache"):
        generator(tolva.Graph("other", [x], [x + 1]))
    with pytest.raises(tolva.ConfigError, match="not 'int4'"):
        generator(decoder(Form()), cache="int4")
