# The public API. __init__.py reads this list at run time.

from .analysis.curves import compare_curves as compare_curves
from .analysis.gradient_flow import gradient_flow as gradient_flow
from .analysis.saliency import saliency as saliency
from .build import build_model as build_model
from .build import load_data as load_data
from .build import summary as summary
from .config.loader import load_config as load_config
from .config.schema import default_config as default_config
from .config.study import Row as Row
from .config.study import Study as Study
from .config.study import grid as grid
from .config.study import load_study as load_study
from .errors import ResnetsError as ResnetsError
from .interchange.exporting import export as export
from .interchange.importing import import_weights as import_weights
from .models.activations import Activation as Activation
from .models.branches import Branch as Branch
from .models.orderings import Ordering as Ordering
from .models.shortcuts import Shortcut as Shortcut
from .models.shortcuts import weighted_sum as weighted_sum
from .runs.listing import load_runs as load_runs
from .studies.estimating import estimate_study as estimate_study
from .studies.reporting import report as report
from .studies.runner import study as study
from .training.evaluate_run import evaluate as evaluate
from .training.prediction import predict as predict
from .training.train import train as train
from .training.trained_model import load as load

__version__: str
