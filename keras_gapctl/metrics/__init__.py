"""How good a generator's samples are, and how steady its training was."""

from keras_gapctl.metrics.classifier import Classifier
from keras_gapctl.metrics.distances import frechet_distance, kernel_distance
from keras_gapctl.metrics.diversity import class_entropy, covered_modes, precision_recall
from keras_gapctl.metrics.pretrained import Pretrained
from keras_gapctl.metrics.scoring import score_samples
from keras_gapctl.metrics.series import collapse_episodes, loss_oscillation, recovery_steps

__all__ = [
    "Classifier",
    "Pretrained",
    "class_entropy",
    "collapse_episodes",
    "covered_modes",
    "frechet_distance",
    "kernel_distance",
    "loss_oscillation",
    "precision_recall",
    "recovery_steps",
    "score_samples",
]
