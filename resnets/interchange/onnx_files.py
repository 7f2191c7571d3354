"""Encodes a trained network, with its normalisation, as an ONNX model."""

import json

from onnx import helper

from resnets import build
from resnets.errors import ConfigError
from resnets.interchange import onnx_graph
from resnets.interchange.weight_files import get_exported_settings
from resnets.models.variables import count_values
from resnets.training.trained_model import TrainedModel

FILE_NAME = "model.onnx"
_MAX_VALUE_COUNT = 500_000_000  # A protobuf message is limited to 2 GiB.


def encode_onnx(trained: TrainedModel) -> bytes:
    if (value_count := count_values(trained.variables)) > _MAX_VALUE_COUNT:
        raise ConfigError(
            f"The network has {value_count:,} values, and the ONNX export is limited to "
            f"{_MAX_VALUE_COUNT:,}. Export it as safetensors."
        )
    trained.check_parts_unchanged()
    graph = onnx_graph.build_graph(
        lambda variables, images: trained.model.apply(variables, trained.preprocess(images)),
        trained.variables,
        build.get_test_image_shape(trained.config),
        trained.model.description.title,
    )
    # This takes the oldest IR version that has the opset, so that older runtimes load the file.
    model = helper.make_model_gen_version(
        graph, opset_imports=[helper.make_opsetid("", onnx_graph.OPSET)], producer_name="resnets"
    )
    metadata = {"settings": get_exported_settings(trained), "class_names": trained.class_names}
    helper.set_model_props(model, {f"resnets.{k}": json.dumps(v) for k, v in metadata.items()})
    return model.SerializeToString()
