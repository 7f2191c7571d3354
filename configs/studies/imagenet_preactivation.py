"""He et al. 2016b, Table 5: top-1 error on one crop. Every network trains at 224×224.

The last row is fb.resnet.torch's model, with its augmentation.
"""

from resnets import Row, Study


def get_study() -> Study:
    def select_model(ordering: str, depth: int) -> dict[str, object]:
        return {"model.ordering": ordering, "model.depth": depth}

    at_320 = {"eval.size": 320}
    rows = [
        Row("original 152, at 320", select_model("original", 152), 21.3, evaluate=at_320),
        Row("original 152, at 224", select_model("original", 152), 23.0),
        Row("pre-activation 152, at 320", select_model("full_preact", 152), 21.1, evaluate=at_320),
        Row("original 200, at 320", select_model("original", 200), 21.8, evaluate=at_320),
        Row("pre-activation 200, at 320", select_model("full_preact", 200), 20.7, evaluate=at_320),
        Row(
            "pre-activation 200, scale and aspect, at 320",
            select_model("full_preact", 200) | {"model.bn_groups": 8},
            20.1,
            config="imagenet_torch",
            evaluate=at_320,
        ),
    ]
    return Study("imagenet_resnet", rows, title="He et al. 2016b, Table 5: ImageNet", seeds=1)
