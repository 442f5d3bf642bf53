"""Config files as people write them."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings, strategies

import tolva
from tests.passes.precision.networks import classifier, narrowed

PLAIN = "[execution_plan]\nconv1=data_type:float16\nhead/*=data_type:float16\n"
ENCODINGS = [
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "utf-32-le",
    "utf-32-be",
    "cp1252",
]
SOURCE = classifier()[0].SerializeToString()


@pytest.fixture
def load(tmp_path):
    def load(contents, source=SOURCE, **options):
        path = tmp_path / "plan é.cfg"
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return narrowed(tolva.Model(source, config=path, **options))

    return load


@pytest.mark.parametrize(
    "contents",
    [
        PLAIN,
        *(PLAIN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        ("\ufeff" + PLAIN.replace("\n", "\r\n")).encode("utf-16-be"),
        *(PLAIN.replace("\n", ending) for ending in ("\r\n", "\r", "\r\r\n", " \t\n\n", "\xa0\n", ";\n")),
        ("# Größe: 5 €\n" + PLAIN).encode("cp1252"),
        PLAIN.strip(),
        PLAIN + "\x1a",
        PLAIN + PLAIN,
        PLAIN.removeprefix("[execution_plan]\n"),
        "; plan\n [ Execution_Plan ] # x=half\n  conv1 = DATA_TYPE : FP16 ; a=b\n#b=half\nhead/*=Half",
        "[execution_plan]\n\"conv1\" = \"data_type:float16\"\n'head/*'=data_type:'fp16'\nconv2=fp32",
        "[execution_plan]\n“conv1”=“float16”\nhead/fc: data_type:float16\nTYPE : conv = fp32",
    ],
)
def test_every_spelling_gives_the_same_plan(load, contents):
    assert load(contents) == {"conv1", "head/fc"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    "name",
    [
        "/a/b.0/Conv:1",
        "k=3",
        "a=half",
        "[x]",
        "layers[0].conv",
        "größe/卷积😀",
        "a b",
        "conv#2",
        "a;b",
        "*",
        "type:Relu",
    ],
)
def test_names_may_hold_anything(load, name, encoding):
    source = classifier((name, *"bcdefgh"))[0]
    assert load(f"[execution_plan]\n{name} = data_type:float16 # ok".encode(encoding), source) == {name}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_one_short_line_is_enough_to_tell_the_encoding(load, encoding):
    names = ["c", "µ", "é€", "größe", "ÉÂãÎc"] + ["vц", "c嬃a", "nثػ", "c합성곱"] * (encoding != "cp1252")
    for name in names:
        source = classifier((name, *"ABCDEFG"))[0]
        for ending in ("", "\n", "\r\n"):
            assert load(f"{name}=half{ending}".encode(encoding), source) == {name}


@given(
    name=strategies.text(strategies.characters(categories=("Lu", "Ll", "Lo")), min_size=1, max_size=8),
    comment=strategies.text(strategies.characters(categories=("L", "N", "P", "S", "Zs")), max_size=20),
    encoding=strategies.sampled_from([name for name in ENCODINGS if name != "cp1252"]),
)
@settings(
    max_examples=100,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
def test_any_name_and_comment_read_back_from_unicode(load, name, comment, encoding):
    text = f"[execution_plan]\n{name}=data_type:float16 # {comment}\n"
    assert load(text.encode(encoding), classifier((name, *"1234567"))[0]) == {name}


@pytest.mark.parametrize(
    ("comment", "encoding"), [("精度、設定。", "shift_jis"), ("精度设置", "gbk"), ("Ѓ точность", "cp1251")]
)
def test_a_comment_in_another_encoding_does_no_harm(load, comment, encoding):
    assert load(f"# {comment}\n{PLAIN}".encode(encoding)) == {"conv1", "head/fc"}


def test_a_name_in_another_encoding_is_refused(load):
    with pytest.raises(tolva.ConfigError, match="line 2: no node is called"):
        load("[execution_plan]\n畳み込み=half\n".encode("shift_jis"), classifier(("畳み込み", *"bcdefgh"))[0])


def test_only_a_config_file_imports_the_detector(tmp_path):
    (tmp_path / "model.onnx").write_bytes(SOURCE)
    (tmp_path / "plan.cfg").write_text(PLAIN)
    program = """if True:
        import sys, tolva
        tolva.Model(sys.argv[1], precision="float16")
        assert "chardet" not in sys.modules
        tolva.Model(sys.argv[1], config=sys.argv[2])
        assert "chardet" in sys.modules"""
    subprocess.run(
        [sys.executable, "-c", program, tmp_path / "model.onnx", tmp_path / "plan.cfg"], check=True
    )


def test_brackets_in_a_glob_mean_themselves_first(load):
    source = classifier(("l[0]/a", "l0/b", *"cdefgh"))[0]
    assert load("l[0]/*=fp16", source) == {"l[0]/a"}


@pytest.mark.parametrize("name", ["#1", " a ", "a\nb", '"q"', "a\\x41", "[s]", "//a", "a=half #"])
def test_a_saved_plan_reads_back(tmp_path, name):
    tolva.Tuning({name: "float16"}, 0, 0, "float16", (), ()).save(tmp_path / "plan.cfg")
    assert narrowed(tolva.Model(classifier((name, *"bcdefgh"))[0], config=tmp_path / "plan.cfg")) == {name}


def test_the_argument_beats_the_file_only_at_the_same_level(load):
    assert load(PLAIN, precision={"conv1": "float32"}) == {"head/fc"}
    assert load(PLAIN, precision={"*": "float32"}) == {"conv1"}
    assert load(PLAIN, precision="float32") == {"conv1", "head/fc"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("conv2=data_type:float61", "line 4: 'float61' is no precision"),
        ("conv2=", "line 4: '' is no precision"),
        ("conv2 float16", "line 4: expected NAME=data_type:float16, but found 'conv2 float16'"),
        ("=float16", "line 4: expected"),
        ("[execution_plan", "line 4: expected"),
        ("\ncnov2=float16", "line 5: no node is called 'cnov2'; did you mean 'conv2'"),
        ("conv1 = fp32", "line 4: 'conv1' is set to float32, but line 2 sets it to float16"),
        ("type:Conv=fp32\nType: conv=fp16", "line 5: .* but line 4"),
        ("type:Covn=fp16", "line 4: there is no operator 'Covn'"),
        ("conv2=fp16, relu2=fp16", "line 4: no node"),
        ("a\0b", "line 4: this is not UTF-8 text"),
    ],
)
def test_a_fault_is_reported_with_its_line(load, line, message):
    with pytest.raises(tolva.ConfigError, match=message):
        load((PLAIN + line).replace("\n", "\r\n"))


def test_an_unknown_section_warns_and_is_skipped(load, caplog):
    with pytest.warns(UserWarning, match=r"line 1: section \[gpu_cache\] is ignored"):
        assert load("[gpu_cache]\nconv2=fp16\nwhatever\n" + PLAIN) == {"conv1", "head/fc"}
    assert "gpu_cache" in caplog.text


def test_what_is_no_file(tmp_path):
    with pytest.raises(FileNotFoundError):
        tolva.Model(SOURCE, config=tmp_path / "absent.cfg")
    for config in (PLAIN, {"conv1": "float16"}):
        with pytest.raises(tolva.ConfigError, match="path of a file"):
            tolva.Model(SOURCE, config=config)


@pytest.mark.filterwarnings("ignore:config, line")
def test_damaged_files_give_a_plan_or_a_config_error(load):
    generator = np.random.default_rng(0)
    refused = 0
    for trial in range(300):
        damaged = bytearray(PLAIN.encode(["utf-8", "utf-16", "utf-32"][trial % 3]))
        for place in generator.integers(len(damaged), size=2):
            damaged[place] = generator.choice([*b"\"'\\[]=:#\n\r\0\xff\xd8\xc3"])
        try:
            assert load(bytes(damaged[: generator.integers(len(damaged) + 1)])) <= {"conv1", "head/fc"}
        except tolva.ConfigError:
            refused += 1
    assert 100 < refused < 300
