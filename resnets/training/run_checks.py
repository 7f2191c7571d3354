"""Checks that apply to training only, and never to opening a stored run."""

from flax import traverse_util

from resnets import build, console
from resnets.config import identity, parts
from resnets.config.schema import Config, Settings
from resnets.config.settings.model import MODEL_PARTS
from resnets.config.training_programs import PROGRAM_FACTORIES
from resnets.errors import ConfigError
from resnets.models.network import Network
from resnets.models.spec import Norm
from resnets.runs.checkpoints import Checkpoints
from resnets.runs.metric_writer import read_rows
from resnets.runs.run_directory import RunDirectory
from resnets.training import freezing

_MAX_USUAL_ADAMW_RATE = 0.03


def check_new_run(config: Config) -> None:
    """Refuses a resolved config that would train without an error and learn nothing."""
    train = config.train
    if train.optimizer == "adamw" and (train.learning_rate or 0) > _MAX_USUAL_ADAMW_RATE:
        console.log_warning(
            f"train.learning_rate={train.learning_rate} suits SGD. For adamw, 0.001 is usual."
        )
    height, width = (
        [config.data.size] * 2 if config.data.size else build.get_test_image_shape(config)[:2]
    )
    side = min(height, width)
    if config.data.cutout > side:
        raise ConfigError(
            f"data.cutout={config.data.cutout} is larger than the {height}×{width} images, and "
            f"would blank most of them entirely. Half the side, {side // 2}, is usual."
        )
    if config.data.pad >= side:
        raise ConfigError(
            f"data.pad={config.data.pad} is not smaller than the {height}×{width} images, so a "
            f"crop could hold only padding. An eighth of the side, {max(1, side // 8)}, is usual."
        )
    network = build.make_network_spec(config)
    if (
        train.batch_size > network.bn_groups
        or network.norm
        or freezing.BN_STATISTICS in train.freeze
    ):
        return
    for block, shapes, _ in network.shapes():
        if any(isinstance(n, Norm) and shapes[n.name][:2] == (1, 1) for n in block.layers):
            raise ConfigError(
                f"With train.batch_size={config.train.batch_size} and model.bn_groups="
                f"{network.bn_groups}, BN in {block.path[0]} would normalise one value per "
                "channel, which erases it. Use a larger batch or larger images."
            )


def check_parts(config: Config, settings: Settings) -> None:
    """`settings` is an earlier result of `identity.serialize_settings(config)`."""
    names = [
        name for name in (*MODEL_PARTS, *PROGRAM_FACTORIES) if parts.needs_tracing(config[name])
    ]
    for name in names:
        retraced = identity.serialize_settings(config, name)[name]
        if not identity.is_same_value(settings[name], retraced):
            raise ConfigError(
                f"{name} computes something different each time that it is traced, so its run "
                "could not be opened again. Draw random numbers from a JAX key, and keep no "
                "state in Python."
            )
    if config.speed.micro_batches > 1 and set(names) & set(MODEL_PARTS):
        shapes = Network(build.make_network_spec(config)).compute_variable_shapes()
        has_groups = (config.model.bn_groups or 1) > 1
        for path in traverse_util.flatten_dict(shapes.get("batch_stats", {})):
            # A shortcut or an activation is not applied to each BN group separately.
            if not has_groups or any(key.startswith(("shortcut", "act")) for key in path):
                raise ConfigError(
                    f"speed.micro_batches={config.speed.micro_batches} would change the batch "
                    f"statistics of your part at {'/'.join(path[:-1])}. Set it to 1."
                )


def check_frozen(config: Config) -> None:
    """Refuses a `train.freeze` that does not fit the network, and otherwise logs its effect."""
    if config.train.freeze:
        shapes = Network(build.make_network_spec(config)).compute_variable_shapes()
        console.log_info(freezing.describe_frozen(config.train.freeze, shapes))


def warn_of_missing_outputs(config: Config, run: RunDirectory, step: int) -> None:
    """Names what `config` requests of steps up to `step`, which were trained without it."""
    train, stored = config.train, run.read_record().settings
    saved_steps = Checkpoints(run.checkpoints).list_steps()
    missing = []
    if steps := [str(n) for n in train.keep_steps if n <= step and n not in saved_steps]:
        missing.append(f"checkpoints at steps {', '.join(steps)} (train.keep_steps)")
    rows = read_rows(run.path)
    if train.record_gradients and not any("gradients" in row for row in rows):
        missing.append("recorded gradients (train.record_gradients)")
    if train.callbacks and not any(row["step"] == 0 and "test_loss" in row for row in rows):
        missing.append("calls of train.callbacks")
    for name, key in ("train.log_every", "train_loss"), ("train.eval_every", "test_loss"):
        logged_steps = {row["step"] for row in rows if key in row}
        period = config[name] if config[name] != stored.get(name) else None
        if period and not logged_steps.issuperset(range(period, step + 1, period)):
            missing.append(f"{key} every {period:,} steps ({name})")
    if missing:
        console.log_warning(
            f"Up to step {step:,}, {run.path} has no {' and no '.join(missing)}. They are written "
            "during training: to get them, repeat this command with a new --workdir."
        )
