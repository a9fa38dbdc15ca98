"""Dense and convolutional layers' arithmetic, rearranged for XLA on a CPU. Results are the same."""

from keras_gapctl.backend.kernels.substitution import materialize, substitute_kernels

__all__ = ["materialize", "substitute_kernels"]
