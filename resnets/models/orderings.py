"""Where BN and the activation sit in a residual unit (He et al. 2016b, Figure 4)."""

from dataclasses import dataclass, fields

from resnets.errors import ConfigError

BN, ACT = "bn", "act"
Steps = tuple[str, ...]


@dataclass(frozen=True)
class Ordering:
    """The steps of a unit. Each field is a tuple of "bn" and "act", in the order applied.

    Args:
        before, between, after_conv: Before the branch's first convolution, between its
            convolutions, and after its last.
        after_add: After the shortcut has joined the paths.
        final: Once, after the network's last unit.

    Example:
        >>> resnets.Ordering(before=("bn",), final=("bn", "act"))
    """

    before: Steps = ()
    between: Steps = (BN, ACT)
    after_conv: Steps = ()
    after_add: Steps = ()
    final: Steps = ()

    def __post_init__(self) -> None:
        for field in fields(self):
            steps = getattr(self, field.name)
            if steps not in ((), (BN,), (ACT,), (BN, ACT), (ACT, BN)):
                raise ConfigError(
                    f"Ordering.{field.name} must be a tuple with at most one 'bn' and one 'act', "
                    f"such as ('bn',) or ('bn', 'act'), not {steps!r}."
                )


ORDERINGS = {
    "original": Ordering(after_conv=(BN,), after_add=(ACT,)),  # (a)
    "bn_after_add": Ordering(after_add=(BN, ACT)),  # (b)
    "relu_before_add": Ordering(after_conv=(BN, ACT)),  # (c)
    "relu_preact": Ordering(before=(ACT,), after_conv=(BN,), final=(ACT,)),  # (d)
    "full_preact": Ordering(before=(BN, ACT), final=(BN, ACT)),  # (e)
    "no_post_activation": Ordering(after_conv=(BN,), final=(BN, ACT)),  # PELU's network
}
