"""The `train` section, and `data.augment`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from resnets.config.parts import MissingPart
from resnets.config.settings.definitions import (
    BATCH_SIZE,
    BELOW_ONE,
    BOOL,
    COUNT,
    NON_NEGATIVE,
    POSITIVE,
    TEXT,
    Setting,
    Settings,
    UnhashedSetting,
    ValueType,
    integer_between,
    one_of,
    tuple_of,
    when,
    when_nonzero,
)
from resnets.errors import ConfigError

_BUILT_IN_METRICS = ("loss", "error", "top5_error", "examples", "objective")


class NamedMetrics:
    """The functions of `train.metrics` as one part, which returns their values by name."""

    def __init__(self, functions: dict[str, Callable]) -> None:
        self.functions, self.__name__ = functions, "+".join(functions)

    def __call__(self, logits: Any, targets: Any) -> dict[str, Any]:
        return {name: function(logits, targets) for name, function in self.functions.items()}

    def __repr__(self) -> str:
        return repr(self.functions)


def get_function_name(function: Callable) -> str:
    function = function.func if isinstance(function, functools.partial) else function
    return getattr(function, "__name__", type(function).__name__)


def _convert_functions(value: Any) -> tuple[Callable, ...]:
    """Accepts one function of two arguments, or a sequence of them."""
    functions = tuple(value) if isinstance(value, tuple | list) else (value,)
    try:
        for function in functions:
            inspect.signature(function).bind(None, None)
    except TypeError:
        raise ValueError from None
    return functions


def _convert_metrics(value: Any) -> NamedMetrics | MissingPart | None:
    if isinstance(value, NamedMetrics | MissingPart):
        return value
    is_named = hasattr(value, "items")  # A config stores a dict as a ConfigDict.
    functions = _convert_functions(list(value.values()) if is_named else value)
    names = list(value) if is_named else [get_function_name(f) for f in functions]
    for name in names:
        if not str(name).isidentifier() or name in _BUILT_IN_METRICS or names.count(name) > 1:
            raise ConfigError(
                f"train.metrics cannot log a function as {name!r}. Names must be distinct "
                f"identifiers other than {', '.join(_BUILT_IN_METRICS)}. Set them with a dict, "
                'as in {"margin": function}.'
            )
    by_name = dict(zip(names, functions, strict=True))
    return NamedMetrics(dict(sorted(by_name.items()))) if names else None


def _convert_names(value: Any) -> tuple[str, ...]:
    """Accepts a sequence, or the command line's text, such as stem,stage1 or ('stem',)."""
    names = value.strip("()[]").split(",") if isinstance(value, str) else value
    if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
        raise ValueError
    return tuple(sorted({name.strip(" '\"") for name in names} - {""}))


def _function_type(expected: str) -> ValueType:
    return ValueType(str, f"a function {expected}", lambda _: False, accepts_parts=True)


_EXAMPLE_FUNCTION = "(logits, targets) that returns one value for each example"
_METRICS = ValueType(
    str, f"a function {_EXAMPLE_FUNCTION}, or a tuple or dict of them", convert=_convert_metrics
)
_CALLBACKS = ValueType(
    str, "a function (trained, row), or a tuple of them", convert=_convert_functions
)
_NAMES = ValueType(str, "a tuple of names, such as stem,stage1", convert=_convert_names)
_FRACTION = ValueType(float, "a fraction of the run, between 0 and 1", lambda x: 0 < x < 1)
_SGD = when("train.optimizer", "sgd", "caffe_sgd")
_PIECEWISE = when("train.schedule", "piecewise")
_BUILT_IN_SCHEDULE = when("train.schedule", "piecewise", "cosine")
_WARMUP = when_nonzero("train.warmup_steps")

AUGMENT_SETTINGS = {
    "data.augment": Setting(
        None,
        _function_type("(key, images, targets) that returns (images, targets)"),
        "[Transforms each training batch](own-training.md#augmentation), after the settings above.",
    ),
}
TRAIN_SETTINGS = {
    "train.init_from": UnhashedSetting(
        None, TEXT, "A run to [fine-tune](weights.md#fine-tuning). Its weights enter the identity."
    ),
    "train.finetune": UnhashedSetting(
        False,
        BOOL,
        "With train.init_from, takes the network and image size from that run, and [starts from "
        "a linear probe](weights.md#fine-tuning). Settings that you assign take precedence.",
    ),
    "train.init_classifier": Setting(
        "random",
        one_of("random", "probe"),
        "A new classifier for train.init_from starts at random, or as a linear probe.",
    ),
    "train.resume_from": UnhashedSetting(
        None,
        TEXT,
        "A run to [continue](runs.md#extending-and-branching), as `RUN` or `RUN@STEP`, with its "
        "optimiser state, step count, data order and history.",
    ),
    "train.freeze": Setting(
        (),
        _NAMES,
        "[What does not train](own-training.md#freezing): names such as `stem` or `stage2/unit1`, "
        "patterns such as `stage*`, and `bn_statistics`.",
    ),
    "train.ema": Setting(
        0.0, BELOW_ONE, "Decay of an [average of the weights](own-training.md#averaged-weights)."
    ),
    "train.steps": Setting(None, COUNT, "Length in steps, 64,000 if train.epochs is also unset."),
    "train.epochs": Setting(None, POSITIVE, "Length in epochs, as an alternative to train.steps."),
    "train.batch_size": Setting(128, BATCH_SIZE, "Examples per step, over all devices."),
    "train.optimizer": Setting(
        "sgd",
        one_of(
            "sgd", "caffe_sgd", "adamw", part="a function from a schedule to an Optax optimiser"
        ),
        "`sgd` has Torch's momentum rule. `caffe_sgd` applies the learning rate in the velocity. "
        "`adamw` has Optax's betas, and needs a learning rate near 0.001.",
    ),
    "train.momentum": Setting(0.9, BELOW_ONE, "Momentum coefficient.", _SGD),
    "train.nesterov": Setting(False, BOOL, "Nesterov momentum.", when_nonzero("train.momentum")),
    "train.bias_rate": Setting(
        1.0, NON_NEGATIVE, "Learning rate multiplier for convolution and dense biases.", _SGD
    ),
    "train.weight_decay": Setting(
        1e-4, NON_NEGATIVE, "L2 coefficient, added to the gradient. With `adamw` it is decoupled."
    ),
    "train.decay_on": Setting(
        "all",
        one_of("all", "kernels", "all_but_biases"),
        "The parameters that decay. `all_but_biases` includes BN's scale and shift.",
        when_nonzero("train.weight_decay"),
    ),
    "train.label_smoothing": Setting(0.0, BELOW_ONE, "Smooths targets, but not reported losses."),
    "train.loss": Setting(
        None,
        _function_type(_EXAMPLE_FUNCTION),
        "[What training minimises](own-training.md#loss-and-metrics), the cross-entropy if unset.",
    ),
    "train.metrics": Setting(
        None, _METRICS, "[More scores](own-training.md#loss-and-metrics), on every split."
    ),
    "train.schedule": Setting(
        "piecewise",
        one_of("piecewise", "cosine", part="a function (step) that returns the learning rate"),
        "Learning rate decay, or [the rate itself](own-training.md#optimiser-and-schedule).",
    ),
    "train.learning_rate": Setting(0.1, NON_NEGATIVE, "Peak learning rate.", _BUILT_IN_SCHEDULE),
    "train.milestones": Setting(
        (0.5, 0.75), tuple_of(_FRACTION), "Points at which the learning rate drops.", _PIECEWISE
    ),
    "train.rate_drop": Setting(0.1, POSITIVE, "Learning rate factor per milestone.", _PIECEWISE),
    "train.warmup_steps": Setting(
        0, integer_between(0), "Warm-up length, capped at 25% of the run.", _BUILT_IN_SCHEDULE
    ),
    "train.warmup_shape": Setting(
        "constant", one_of("constant", "linear"), "Learning rate curve during warm-up.", _WARMUP
    ),
    "train.warmup_factor": Setting(0.1, BELOW_ONE, "Learning rate factor at step 0.", _WARMUP),
    "train.precision": Setting(
        None,
        one_of("float32", "bfloat16"),
        "The dtype of convolutions. If unset, it is `bfloat16` on TPUs and on NVIDIA GPUs from "
        "Ampere on. Parameters, BN and the residual stream are always float32.",
    ),
    "train.log_every": UnhashedSetting(100, COUNT, "Steps between rows of metrics.jsonl."),
    "train.eval_every": UnhashedSetting(
        None, COUNT, "Steps between evaluations. If unset, at least an epoch and 2% of the run."
    ),
    "train.checkpoint_every": UnhashedSetting(
        None, COUNT, "Steps between checkpoints. If unset, one is saved every two minutes."
    ),
    "train.keep_steps": UnhashedSetting(
        (), tuple_of(COUNT), "Steps whose checkpoints are retained."
    ),
    "train.callbacks": UnhashedSetting(
        (), _CALLBACKS, "[Called](own-training.md#callbacks) at step 0 and at each evaluation."
    ),
    "train.record_gradients": UnhashedSetting(
        False, BOOL, "[Records each unit's gradient](gradient-flow.md#during-training)."
    ),
}


def check_training(values: Settings) -> None:
    batch_size, groups = values["train.batch_size"], values["model.bn_groups"]
    if groups and batch_size % groups:
        raise ConfigError(
            f"train.batch_size={batch_size} does not divide into model.bn_groups={groups} groups."
        )
    has_groups = groups and (groups > 1 or values["model.norm"] == "batch")
    name = "model.bn_groups" if has_groups else "train.batch_size"
    if values[name] % (count := values["speed.micro_batches"]):
        raise ConfigError(f"speed.micro_batches={count} must divide {name}={values[name]}.")
    last_kept, steps = max(values["train.keep_steps"], default=0), values["train.steps"]
    if steps and last_kept > steps:
        raise ConfigError(f"train.keep_steps contains {last_kept}, past the last step, {steps}.")
