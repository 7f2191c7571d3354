"""The commands. Each calls one public function, and returns its result as data and as text."""

# Importing a module registers its commands, in the order in which --help lists them.
from resnets.commands import training, evaluation, analysis, studies, interchange  # noqa: F401, I001
from resnets.commands.registry import COMMANDS as COMMANDS
