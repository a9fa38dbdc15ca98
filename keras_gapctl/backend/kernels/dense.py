"""A dense layer's products, arranged so that XLA copies the batch and not the kernel."""

from keras.ops import matmul, transpose

from keras_gapctl import backend
from keras_gapctl.backend import Tensor
from keras_gapctl.backend.kernels.bilinear import Bilinear


class Dense(Bilinear):
    def outputs(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        return matmul(inputs, kernel)

    def inputs(self, kernel: Tensor, outputs: Tensor) -> Tensor:
        # A product's right side is repacked each time, and its left side is read in place.
        return transpose(backend.barrier(matmul(kernel, transpose(outputs))))

    def kernel(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        # If XLA folds the transposition into the product, it calls a slower library.
        return matmul(backend.barrier(transpose(inputs)), outputs)
