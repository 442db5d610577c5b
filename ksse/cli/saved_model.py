"""What `ksse predict` and `ksse embed` share: a saved model, its inputs, and where it runs."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ksse.cli.arguments import SUBCOMMANDS
from ksse.errors import InputError

if TYPE_CHECKING:
    from ksse.runs.model import Model


def model_parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"ksse {command}", description=SUBCOMMANDS[command])
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a run's directory, or its model.pt")
    add("images", type=Path, metavar="IMAGES", help="a folder, one image, or a feature file")
    add("--method", help="a head in the model, such as ksse_inductive; by default ksse")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add(
        "--accelerator",
        choices=["auto", "cpu", "cuda"],
        default="auto",
        help="for the backbone alone",
    )
    add("--batch-size", type=int, metavar="N", help="images the backbone takes at once")
    add("--skip-corrupt", action="store_true", help="leave unreadable images out, and count them")
    add("--weights", metavar="FILE", help="the backbone's weights, where they cannot be downloaded")
    add("--cache-dir", metavar="DIR", help="where features are cached")
    add(
        "--trust-code",
        action="store_true",
        help="let the model call installed code to build its backbone",
    )
    return parser


def open_model(arguments: argparse.Namespace) -> "Model":
    if arguments.output and arguments.output.is_dir():
        raise InputError(f"--output must be a file, but {arguments.output} is a folder")
    if arguments.output and arguments.output.resolve() in (
        arguments.images.resolve(),
        arguments.model.resolve(),
    ):
        raise InputError(f"--output would overwrite the input {arguments.output}")

    from ksse.devices import choose_device
    from ksse.runs.model import load_model

    choose_device(arguments.device)
    names = ("device", "batch_size", "cache_dir", "weights", "trust_code")
    model = load_model(arguments.model, **{name: getattr(arguments, name) for name in names})
    return replace(model, compute=replace(model.compute, accelerator=arguments.accelerator))


def answer(
    model: "Model", estimator: Any, method: str, arguments: argparse.Namespace
) -> tuple[list[str], Any]:
    """The inputs' names, and what the estimator's `method` gives for them."""
    from ksse.devices import choose_device
    from ksse.modules.head import predict_under_trainer

    names, features = model.queries(arguments.images, arguments.skip_corrupt)
    return names, predict_under_trainer(
        estimator, method, features, choose_device(arguments.device), {}
    )
