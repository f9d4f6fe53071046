"""The classifiers by the names that recipes and model files use."""

from edcap_dist.classifiers.ccat import CCAT
from edcap_dist.classifiers.enae import EnAE
from edcap_dist.classifiers.ensemble import Ensemble
from edcap_dist.classifiers.estimator import Classifier
from edcap_dist.classifiers.mlp import MLP
from edcap_dist.classifiers.rmaggnet import RMAggNet

KINDS: dict[str, type[Classifier]] = {each.kind: each for each in (EnAE, MLP, RMAggNet, Ensemble, CCAT)}
