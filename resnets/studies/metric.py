"""The score that a report summarizes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from resnets.errors import ConfigError
from resnets.runs.pooling import Run


@dataclass(frozen=True)
class Metric:
    name: str = "test_error"  # A key of result.json.

    @property
    def is_default(self) -> bool:
        """Published figures, top-5 errors and PELU's errors are shown only beside the default."""
        return self.name == "test_error"

    @property
    def is_error(self) -> bool:
        return self.name.endswith(("test_error", "train_error", "validation_error", "top5_error"))

    @property
    def is_minimized(self) -> bool:
        """A diverged run has a rank only if lower values are known to be better."""
        return self.is_error or self.name.endswith("_loss")

    @property
    def label(self) -> str:
        return f"{self.name.replace('_', ' ')} (%)" if self.is_error else self.name

    def format_value(self, value: float | None, sign: str = "") -> str:
        return "" if value is None else format(value, sign + (".2f" if self.is_error else ".4g"))

    def format_spread(self, mean: float | None, deviation: float | None) -> str:
        """Returns "mean ± deviation", with the same decimals in both."""
        if mean is None or deviation is None:
            return self.format_value(mean)
        exponent = math.floor(math.log10(max(abs(mean), deviation) or 1))
        decimals = 2 if self.is_error else max(0, 3 - exponent)  # Four significant digits.
        specification = f".{decimals}f" if decimals < 7 else ".3e"
        return f"{mean:{specification}} ± {deviation:{specification}}"

    def get_value(self, run: Run) -> float | None:
        """Returns None unless the run is done and has a finite value."""
        value = run.status.scores.get(self.name) if run.status.state == "done" else None
        return value if isinstance(value, int | float) and math.isfinite(value) else None

    def check_recorded(self, runs: Iterable[Run]) -> None:
        scores = [run.status.scores for run in runs if run.status.state == "done"]
        if (names := set().union(*scores)) and self.name not in names:
            raise ConfigError(
                f"No finished run has the metric {self.name!r}; expected one of "
                f"{', '.join(map(repr, sorted(names)))}."
            )
