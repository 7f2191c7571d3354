"""He et al.'s comparisons at a size for a laptop: 32 layers, batch 64, and one seed.

resnets study reduced --budget=0.03125

That budget gives 2,000 steps a run, and the table in docs/results.md.
"""

from resnets import Row, Study, load_study

SMALLER = {
    "model.depth": 32,
    "model.bn_groups": 1,  # Still 64 images a group.
    "train.batch_size": 64,
    "train.log_every": 50,
    "train.eval_every": 500,
}


def get_study() -> Study:
    def reduce_depth(row: Row) -> Row:
        overrides = {**row.overrides, "model.depth": 32}
        error = row.published if isinstance(row.published, str) else f"{row.published:.2f}"
        return Row(row.name.removesuffix(" 110"), overrides, f"{error} at 110 layers")

    table_1 = [row for row in load_study("shortcuts").rows if "-7" not in row.name]
    table_2 = [row for row in load_study("orderings").rows[1:] if "110" in row.name]
    half_open = {"model.shortcut": "exclusive_gate", "model.gate_bias": 0}
    table_1[4] = Row("exclusive gate, bias 0", half_open, "fail")  # Replaces the search.
    plain = {"model.depth": 14, "model.shortcut": "none"}
    rows = [
        *map(reduce_depth, table_1 + table_2),
        Row("original, 14 layers", {"model.depth": 14}),
        Row("no shortcut, 14 layers", plain, baseline="no shortcut"),
    ]
    title = "He et al. 2016, reduced to 32 layers at batch 64"
    return Study("cifar_resnet", rows, title=title, seeds=1, overrides=SMALLER)
