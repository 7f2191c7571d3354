"""Exports a run's weights, or a config's architecture, for PyTorch, ONNX or Caffe."""

import os
from pathlib import Path

from ml_collections import ConfigDict

from resnets.config.loader import load_config
from resnets.config.resolver import resolve
from resnets.config.shipped import is_config_source
from resnets.errors import ConfigError
from resnets.interchange import weight_files
from resnets.interchange.caffe_files import TEXT_FILES, WEIGHT_FILES, Databases, make_caffe_files
from resnets.runs import file_io
from resnets.training.trained_model import ConfigSource, TrainedModel, load

_MAX_EXPORT_SECONDS = 60


def export(
    source: ConfigDict | TrainedModel | str | os.PathLike[str],
    format: str,
    out: str | os.PathLike[str],
    config: ConfigSource = None,
    step: int | None = None,
    **databases: str,
) -> list[str]:
    """Writes a network in the format of another framework, and returns the paths of the files.

    Args:
        source: A run directory or a loaded model. For "caffe", it may also be a config.
        format: "safetensors", with PyTorch's tensor names and layouts; "onnx", which maps uint8
            images of shape (N, H, W, C) to logits of shape (N, classes); or "caffe".
        out: The output directory.
        config, step: As for `resnets.load`.
        **databases: Caffe's `train`, `test` and `mean` paths, and its `backend`, lmdb or leveldb.

    Example:
        >>> resnets.export("resnet20", "safetensors", "exported")
        ['exported/model.safetensors']
    """
    if format not in ("safetensors", "onnx", "caffe"):
        raise ConfigError(f"format is {format!r}; expected safetensors, onnx or caffe.")
    if databases.get("backend", "lmdb") not in ("lmdb", "leveldb"):
        raise ConfigError(f"backend is {databases['backend']!r}; expected lmdb or leveldb.")
    if format != "caffe" and databases:
        raise ConfigError("Databases and a mean file apply only to the caffe format.")
    directory = Path(out).expanduser()
    if isinstance(source, str | os.PathLike):
        source = load_config(source) if is_config_source(source) else load(source, config, step)
    if isinstance(source, TrainedModel) and format != "safetensors":
        source.check_classifier()
    if isinstance(source, ConfigDict):
        if format != "caffe":
            raise ConfigError(f"A config has no weights. format={format} requires a run.")
        if (directory / WEIGHT_FILES[0]).exists():
            raise ConfigError(f"{directory} has another export's weights. Choose another --out.")
        files = make_caffe_files(resolve(source), None, Databases(**databases))
    elif format == "caffe":
        files = make_caffe_files(source.config, source, Databases(**databases))
    elif format == "onnx":
        from resnets.interchange import onnx_files  # Only this format needs the onnx package.

        files = {onnx_files.FILE_NAME: onnx_files.encode_onnx(source)}
    else:
        files = {weight_files.FILE_NAME: weight_files.encode_safetensors(source)}
    with file_io.translate_write_errors(directory):
        if paths := _find_legacy_export(directory, format):  # Recording allows overwriting them.
            file_io.record_outputs(directory, {path.name: path.read_bytes() for path in paths})
    file_io.write_outputs(directory, files)
    return [str(directory / name) for name in files]


def _find_legacy_export(directory: Path, format: str) -> list[Path]:
    """Returns the files of an unmodified export by 0.4.0, which kept no record of its outputs."""
    if format == "safetensors":
        return list(filter(weight_files.has_valid_checksum, [directory / weight_files.FILE_NAME]))
    paths = [directory / name for name in TEXT_FILES]
    if format != "caffe" or not all(path.is_file() for path in paths):
        return []
    if any(map(file_io.is_recorded_output, paths)):
        return []
    if not paths[-1].read_bytes().startswith(b"The input\nStart from RGB pixels on 0-255"):
        return []
    if all((directory / name).is_file() for name in WEIGHT_FILES):
        paths += [directory / name for name in WEIGHT_FILES]
    # Caffe's files have no checksums, so their modification times must be in the order of writing.
    times = [path.stat().st_mtime for path in paths]
    return paths if times == sorted(times) and times[-1] - times[0] < _MAX_EXPORT_SECONDS else []
