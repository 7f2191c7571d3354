"""He et al. 2016a's ImageNet networks, Tables 2 and 3: top-1 error on ten crops."""

from resnets import Row, Study


def get_study() -> Study:
    def make_row(name: str, depth: int, published: float, baseline: str, **model: str) -> Row:
        overrides = {"model.depth": depth, **{f"model.{k}": v for k, v in model.items()}}
        return Row(name, overrides, published, baseline=baseline, evaluate={"eval.crops": 10})

    rows = [
        make_row("plain-18", 18, 27.94, "plain-18", shortcut="none"),
        make_row("ResNet-18 A", 18, 27.88, "plain-18", widening="pad"),
        make_row("plain-34", 34, 28.54, "plain-18", shortcut="none"),
        make_row("ResNet-34 A", 34, 25.03, "plain-34", widening="pad"),
        make_row("ResNet-34 B", 34, 24.52, "plain-34", widening="project"),
        make_row("ResNet-34 C", 34, 24.19, "plain-34", widening="project_all"),
        make_row("ResNet-50", 50, 22.85, "ResNet-34 B"),
        make_row("ResNet-101", 101, 21.75, "ResNet-34 B"),
        make_row("ResNet-152", 152, 21.43, "ResNet-34 B"),
    ]
    return Study("imagenet_resnet", rows, title="He et al. 2016a: ImageNet, ten crops", seeds=1)
