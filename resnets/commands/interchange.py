"""The commands that read and write outside formats."""

from argparse import Namespace
from pathlib import Path

import resnets
from resnets.commands.registry import (
    STEP_ARGUMENT,
    Output,
    make_argument,
    register_command,
    resolve_config,
    select_options,
)
from resnets.config.schema import Settings
from resnets.data.text_files import read_lines
from resnets.errors import ConfigError


@register_command(
    "import",
    make_argument(
        "weights", "a safetensors file, a directory or a Hugging Face name", metavar="WEIGHTS"
    ),
    make_argument(
        "--config", "supplies what the model's files do not state", default="imagenet_torch"
    ),
    make_argument("--workdir", "the run directory to create; default: runs/<name of WEIGHTS>"),
    make_argument("--class-names", "a text file with one name per line", type=Path),
)
def run_import(args: Namespace, overrides: Settings) -> Output:
    """Creates a run from the weights of a PyTorch, timm or Transformers ResNet."""
    config = resnets.load_config(args.config, overrides)
    names = read_lines(args.class_names.expanduser()) if args.class_names else None
    result = resnets.import_weights(args.weights, config, args.workdir, names)
    return result, f"{result['model']}, {result['parameters']:,} parameters: {result['workdir']}"


@register_command(
    "export",
    make_argument("run", "a run directory", metavar="RUN", nargs="?"),
    make_argument("--config", "the architecture to export, or the config that defines RUN's parts"),
    STEP_ARGUMENT,
    make_argument(
        "--format", "the output format", choices=["caffe", "onnx", "safetensors"], required=True
    ),
    make_argument("--out", "the output directory", required=True),
    make_argument("--train-db", "Caffe's training database", dest="train"),
    make_argument("--test-db", "Caffe's test database", dest="test"),
    make_argument("--mean-file", "Caffe's mean file", dest="mean"),
    make_argument("--backend", "the databases' format; default: lmdb", choices=["lmdb", "leveldb"]),
)
def run_export(args: Namespace, overrides: Settings) -> Output:
    """Writes a run or an architecture for PyTorch, ONNX or Caffe."""
    if args.run and overrides:
        raise ConfigError(f"{next(iter(overrides))} was fixed in training: a run exports as it is.")
    if not args.run and (not args.config or args.step is not None):
        raise ConfigError("export needs a run directory, or --config without --step.")
    source = args.run or resolve_config(args.config, overrides)
    options = select_options(args, "train", "test", "mean", "backend")
    files = resnets.export(source, args.format, args.out, args.config, args.step, **options)
    return {"files": files}, "\n".join(files)
