"""The commands' arguments and their help."""

import argparse
from collections.abc import Callable, Sequence

import tolva
from tolva._cli import commands, generation

Parser = argparse.ArgumentParser


def _shape(text: str) -> tuple[str | None, tuple[int | str, ...]]:
    name, _, sizes = text.rpartition("=")
    parts = [part.strip() for part in sizes.split(",")] if sizes else []
    if not all(part.isdecimal() or part == "-1" or part.isidentifier() for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as x=1,3,224,224 or x=batch,128")
    return name or None, tuple(part if part.isidentifier() else int(part) for part in parts)


def _at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} up")
        return int(text)

    return count


def _add_shapes(parser: Parser) -> None:
    parser.add_argument(
        "--shape",
        metavar="[NAME=]SIZES",
        type=_shape,
        action="append",
        default=[],
        help="an input's shape in place of the file's, as x=1,3,224,224; a name in place of a number makes "
        "that dimension dynamic; repeatable",
    )


def _add_precision(parser: Parser) -> None:
    parser.add_argument(
        "--precision", metavar="TYPE", help="float32, float16, bfloat16 or int8 for the whole model"
    )
    parser.add_argument(
        "--config", metavar="FILE", help="a precision for each node, as `tolva tune` can write"
    )
    parser.add_argument(
        "--weights", metavar="TYPE", help="store large weights as float16, bfloat16, int8 or int4"
    )


def _add_context(parser: Parser) -> None:
    parser.add_argument("--threads", type=_at_least(1), help="default: all that the process may use")
    parser.add_argument(
        "--device", action="append", help="cpu, opencl, gpu or npu; repeat it to list them by preference"
    )


def _add_model_options(parser: Parser) -> None:
    _add_shapes(parser)
    _add_context(parser)
    _add_precision(parser)
    parser.add_argument("--no-optimize", action="store_true", help="run one step for each node")


def _add_inputs(parser: Parser) -> None:
    parser.add_argument("files", metavar="input", nargs="*", default=[], help="files, as for --input")
    parser.add_argument(
        "-i",
        "--input",
        metavar="[NAME=]FILE",
        nargs="+",
        action="extend",
        default=[],
        help="inputs by name or in order: .npy, .npz, ONNX .pb, raw .bin, or a folder of input_N.pb; "
        "without any, they are random",
    )
    parser.add_argument(
        "--input-dtype",
        metavar="[NAME=]TYPE",
        action="append",
        default=[],
        help="what raw .bin files hold, if that is not the input's own type",
    )
    parser.add_argument("--random", action="store_true", help="make up the inputs that no file gives")
    parser.add_argument("--seed", type=_at_least(0), default=0, help="for random inputs (default: 0)")


def _add_outputs(parser: Parser) -> None:
    parser.add_argument(
        "--outputs",
        metavar="TENSOR",
        nargs="+",
        action="extend",
        help="any tensors, in place of the model's outputs",
    )


def _run(parser: Parser) -> None:
    _add_inputs(parser)
    _add_outputs(parser)
    parser.add_argument(
        "-o", "--save", metavar="PATH", help="write the outputs to an .npz, or as .npy files into a folder"
    )
    parser.add_argument(
        "--show", metavar="N", type=_at_least(0), default=8, help="values to print (default: 8)"
    )
    _add_model_options(parser)


def _convert(parser: Parser) -> None:
    parser.add_argument(
        "target", nargs="?", metavar="output", help="default: the model's name, ending in .tolva"
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="the same, as an option")
    _add_shapes(parser)
    parser.add_argument(
        "--input-format",
        metavar="[NAME=]FORMAT",
        action="append",
        default=[],
        help="NHWC makes image inputs take their channels last",
    )
    _add_outputs(parser)
    _add_precision(parser)
    parser.add_argument(
        "--packed",
        action=argparse.BooleanOptionalAction,
        help="also hold the weights as this processor reads them: larger, but starts sooner",
    )


def _bench(parser: Parser) -> None:
    _add_inputs(parser)
    parser.add_argument(
        "--warmup", metavar="N", type=_at_least(0), default=3, help="untimed runs first (default: 3)"
    )
    parser.add_argument(
        "--loops", metavar="N", type=_at_least(1), help="timed runs (default: as many as fill 2 s)"
    )
    parser.add_argument("--profile", action="store_true", help="also time each step")
    parser.add_argument("--trace", metavar="FILE", help="save that profile in Chrome's trace format")
    _add_model_options(parser)


def _check(parser: Parser) -> None:
    _add_inputs(parser)
    against = parser.add_mutually_exclusive_group()
    against.add_argument(
        "--reference",
        metavar="ENGINE|FILE",
        default="unoptimized",
        help="onnxruntime, onnx, another model, or by default unoptimized: tolva itself, node by node",
    )
    against.add_argument(
        "-e",
        "--expected",
        metavar="[TENSOR=]FILE",
        nargs="+",
        action="extend",
        help="expected values instead, in files as for --input; a folder holds output_N.pb",
    )
    parser.add_argument("--rtol", type=float, help="default: by the precision")
    parser.add_argument("--atol", type=float, help="default: rtol times each tensor's largest magnitude")
    _add_model_options(parser)


def _tune(parser: Parser) -> None:
    parser.add_argument(
        "--samples", metavar="FILE", nargs="+", action="extend", default=[], help="one feed in each .npz"
    )
    _add_inputs(parser)
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        required=True,
        help="the tuned model, as .tolva or .onnx; any other name gets a config for 16 bits",
    )
    parser.add_argument(
        "--max-error", type=float, default=1e-2, help="relative, on any output (default: 0.01)"
    )
    parser.add_argument("--goal", choices=["speed", "size"], help="for a model (default: speed)")
    parser.add_argument("--dtype", metavar="TYPE", help="for a config: float16 (default) or bfloat16")
    _add_context(parser)


def _generate(parser: Parser) -> None:
    parser.add_argument(
        "model", help="a folder of ONNX files or safetensors, or a name on the Hugging Face hub"
    )
    parser.add_argument(
        "prompt", nargs="?", help="without it, standard input is the prompt, or in a terminal a chat starts"
    )
    parser.add_argument("--system", metavar="TEXT", help="a system message to start the chat with")
    parser.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    sampling = parser.add_argument_group("sampling")
    sampling.add_argument(
        "-n", "--max-tokens", metavar="N", type=_at_least(1), help="default: until the model ends its reply"
    )
    sampling.add_argument("--temperature", metavar="T", type=float, help="default: 0, the likeliest token")
    sampling.add_argument("--top-k", metavar="K", type=_at_least(0), help="draw from the K likeliest tokens")
    sampling.add_argument("--top-p", metavar="P", type=float, help="draw from the likeliest that add up to P")
    sampling.add_argument(
        "--min-p", metavar="P", type=float, help="draw from those at least P times as likely as the best"
    )
    sampling.add_argument("--repetition-penalty", metavar="R", type=float, help="above 1, repeat less")
    sampling.add_argument("--seed", type=_at_least(0), help="default: another each time")
    sampling.add_argument("--beams", metavar="N", type=_at_least(1), help="search with N beams")
    sampling.add_argument("--stop", metavar="TEXT", action="append", help="end before this text; repeatable")
    parser.add_argument("--revision", help="a branch, a tag or a commit on the hub")
    parser.add_argument("--file", metavar="NAME", help="the ONNX decoder to use, where there are several")
    parser.add_argument("--cache", metavar="TYPE", help="keep the past as float32, float16, bfloat16 or int8")
    parser.add_argument("--context-length", metavar="N", type=_at_least(2), help="default: the model's own")
    _add_context(parser)
    _add_precision(parser)


_COMMANDS: list[
    tuple[Callable[[argparse.Namespace], commands.Outcome], Callable[[Parser], None] | None, str]
] = [
    (commands.run, _run, "model.onnx -i image=photo.npy --save results.npz"),
    (commands.convert, _convert, "model.onnx model.tolva --shape image=1,224,224,3 --input-format NHWC"),
    (commands.inspect, _add_model_options, "model.onnx --shape ids=1,128"),
    (commands.bench, _bench, "model.onnx --threads 2 --profile"),
    (commands.check, _check, "model.onnx -i feed.npz --reference onnxruntime"),
    (commands.tune, _tune, "model.onnx --samples one.npz two.npz --max-error 0.05 -o fast.tolva"),
    (generation.generate, _generate, 'HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"'),
    (commands.devices, None, "--json"),
]


def _model_first(words: Sequence[str]) -> list[str]:
    """The usage line shows the model last, where an option that takes several values would swallow it."""
    models = [word for word in words if word.lower().endswith((".onnx", ".tolva"))]
    if len(models) == 1 and words[0].startswith("-"):
        return [*models, *(word for word in words if word not in models)]
    return list(words)


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser(
        prog="tolva",
        description="Run, convert and examine ONNX models, and generate text.",
        epilog="`tolva COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"tolva {tolva.__version__}")
    choices = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command, add_arguments, example in _COMMANDS:
        name = command.__name__
        own = choices.add_parser(
            name, help=command.__doc__, description=command.__doc__, epilog=f"example: tolva {name} {example}"
        )
        own.set_defaults(command=command)
        if command not in (generation.generate, commands.devices):
            own.add_argument("model", help="an .onnx or a .tolva file")
        if add_arguments:
            add_arguments(own)
        own.add_argument(
            "--plugin",
            metavar="FILE",
            action="append",
            default=[],
            help="load custom operators first, from a shared library or a .py file; repeatable",
        )
        own.add_argument("--json", action="store_true", help="print the result as JSON")
    if not arguments or arguments[0] not in choices.choices:
        return parser.parse_args(arguments)
    # Only a command's own parser can take a file that follows the options.
    name, *words = arguments
    words = words if name in ("convert", "generate") else _model_first(words)
    options = choices.choices[name].parse_intermixed_args(words)
    if "files" in options:
        options.input = [*options.files, *options.input]
    return options
