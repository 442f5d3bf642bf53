"""Chat templates."""

import json
from datetime import datetime
from types import MappingProxyType

import pytest

import tolva
from tests.generate.vocabularies import BEGIN, TEMPLATE, byte_fallback, write_tokenizer
from tolva._generate.chat import ChatTemplate
from tolva._generate.prompts import Prompter
from tolva._generate.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "héllo <b>"}]


@pytest.fixture
def render(tmp_path):
    def call(template, messages=HELLO, **variables):
        write_tokenizer(tmp_path, byte_fallback(), chat_template=template)
        return ChatTemplate(tmp_path, Tokenizer(tmp_path)).render(messages, variables)

    return call


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (TEMPLATE, "<s>user: héllo <b></s>assistant:"),
        ("  {% if true %}\na\n  {% endif %}\nb\n", "a\nb"),
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": "héllo <b>"}'),
        ("{{ {'b': 1, 'a': 2} | tojson(indent=1, sort_keys=true) }}", '{\n "a": 2,\n "b": 1\n}'),
        (
            "{% for n in range(5) %}{% if n == 1 %}{% continue %}"
            "{% elif n == 3 %}{% break %}{% endif %}{{ n }}{% endfor %}",
            "02",
        ),
        (
            "{% set a, b = 2 ** 3, 'x' * 2 %}"
            "{% for n in b %}{{ loop.revindex * a }}{{ loop.last }}{% endfor %}"
            "{% set c = missing %}{% for n in c %}{% else %}{{ c is defined }}{% endfor %}",
            "16False8TrueFalse",
        ),
        ("{% set n = namespace(a=1) %}{% generation %}{% set n.a = 2 %}x{% endgeneration %}{{ n.a }}", "x2"),
        (
            "{{ tools is none }} {{ enable_thinking is defined }} {{ pad_token is defined }}",
            "True False False",
        ),
    ],
)
def test_templates_find_what_transformers_gives_them(template, text, render):
    assert render(template) == text


def test_a_template_can_tell_the_date(render):
    before = datetime.now().year
    assert before <= int(render("{{ strftime_now('%Y') }}")) <= datetime.now().year


def test_variables_reach_the_template(render):
    assert (
        render("{{ enable_thinking }} {{ tools[0].name }}", enable_thinking=False, tools=[{"name": "f"}])
        == "False f"
    )
    assert render(TEMPLATE, add_generation_prompt=False).endswith("</s>")


def test_messages_may_be_any_mappings_and_lose_what_is_none(render):
    message = MappingProxyType({"role": "user", "content": [MappingProxyType({"text": "a"})], "name": None})
    assert render("{{ messages | tojson }}", [message]) == '[{"role": "user", "content": [{"text": "a"}]}]'


def test_a_last_message_of_the_assistant_is_continued(render):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    assert render(TEMPLATE, messages) == "<s>user: héllo <b></s>assistant: Well,"
    assert render(TEMPLATE, messages, add_generation_prompt=True).endswith("Well,</s>assistant:")
    assert messages[-1]["content"] == "Well,"


def test_named_templates_are_chosen_by_the_tools(render):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    assert (render(named), render(named, tools=[{}])) == ("plain", "tools")
    with pytest.raises(tolva.ModelError, match=r"default.*'tool_use'"):
        render(named[1:])


def test_a_template_may_have_a_file_of_its_own(render, tmp_path):
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "json"}))
    assert (render(None), render("settings")) == ("json", "settings")
    (tmp_path / "chat_template.jinja").write_bytes("\ufeffé\r\nb\r\n".encode())
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    assert (render("settings"), render("settings", tools=[])) == ("é\nb", "tools")


def test_the_first_token_is_not_doubled(tmp_path):
    prompter = Prompter(write_tokenizer(tmp_path, byte_fallback(), chat_template=TEMPLATE))
    assert prompter.encode(HELLO, {}).count(BEGIN) == prompter.encode("hello", {}).count(BEGIN) == 1


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        (None, tolva.InputError, "no chat template"),
        ("{{ raise_exception('roles must\x1b alternate') }}", tolva.InputError, r"roles must\\x1b alternate"),
        ("{% if %}", tolva.ModelError, "template is invalid"),
        ([1], tolva.ModelError, "cannot be read"),
        ("{{ messages[0].content + 1 }}", tolva.ModelError, "TypeError"),
        ("{{ messages.__class__.__mro__ }}", tolva.ModelError, "SecurityError"),
        ("{{ raise_exception.__globals__.json }}", tolva.ModelError, "SecurityError"),
        ("{{ messages.append(1) }}", tolva.ModelError, "SecurityError"),
        ("{% include 'tokenizer.json' %}", tolva.ModelError, "no loader"),
    ],
)
def test_a_failing_template_gives_a_clear_error(template, error, message, render):
    with pytest.raises(error, match=message):
        render(template)


MANY = "{% set many = range(100000) | list %}"


@pytest.mark.parametrize(
    "template",
    [
        MANY + "{% for a in many %}{% for b in many %}{% endfor %}{% endfor %}",
        MANY + "{% for a in many %}{% for b in many if b < 0 %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% for a in [60] recursive %}{% if a %}{{ loop([a - 1, a - 1]) }}{% endif %}{% endfor %}",
    ],
)
def test_a_template_that_never_ends_is_stopped(template, render, monkeypatch):
    monkeypatch.setattr("tolva._generate.sandbox._MOST_SECONDS", 0.05)
    with pytest.raises(tolva.LimitError, match="has not finished"):
        render(template)


@pytest.mark.parametrize(
    "template",
    [
        "{{ 'a' * 10 ** 12 }}",
        "{{ 10 ** 12 * [0] }}",
        "{{ 9 ** (9 ** 9) }}",
        "{% set n = namespace(a='a') %}{% for _ in range(60) %}{% set n.a = n.a ~ n.a %}{% endfor %}",
        "{% set n = namespace(a=3) %}{% for _ in range(60) %}{% set n.a = n.a * n.a %}{% endfor %}",
        "{% macro f(a) %}{{ f(a + a) }}{% endmacro %}{{ f('a') }}",
        "{% set a = 'a' * 10 ** 6 %}{% for _ in range(10 ** 5) %}{{ a }}{% endfor %}",
    ],
)
def test_a_template_that_grows_without_bound_is_stopped(template, render):
    with pytest.raises(tolva.LimitError, match="more than 67,108,864"):
        render(template)


def test_a_template_gets_no_objects(render, tmp_path):
    with pytest.raises(tolva.InputError, match="PosixPath"):
        render("{{ messages[0].content.touch() }}", [{"role": "user", "content": tmp_path / "touched"}])
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("message", ["hello", {"content": "hello"}])
def test_a_wrong_message_is_named(message, render):
    with pytest.raises(tolva.InputError, match="message 1 is not"):
        render(TEMPLATE, [*HELLO, message])
