"""A product of inputs and a kernel, whose gradients of every order are its own three routines."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from keras_gapctl import backend
from keras_gapctl.backend import Tensor

_ROLES = ("inputs", "kernel", "outputs")


class Bilinear(ABC):
    """The three partial derivatives of ⟨outputs, product(inputs, kernel)⟩.

    Each is named after the role it gives, and takes the other two. The first is the product.
    """

    @abstractmethod
    def outputs(self, inputs: Tensor, kernel: Tensor) -> Tensor: ...

    @abstractmethod
    def inputs(self, kernel: Tensor, outputs: Tensor) -> Tensor: ...

    @abstractmethod
    def kernel(self, inputs: Tensor, outputs: Tensor) -> Tensor: ...

    def __call__(self, **given: Tensor) -> Tensor:
        """The role that is not given, differentiable in the two that are."""
        (missing_role,) = (role for role in _ROLES if role not in given)
        roles = list(given)

        def product(*tensors: Tensor) -> Tensor:
            return getattr(self, missing_role)(**dict(zip(roles, tensors, strict=True)))

        def gradient(index: int, tensors: Sequence[Tensor], upstream: Tensor) -> Tensor:
            return self(**{roles[1 - index]: tensors[1 - index], missing_role: upstream})

        return backend.call_with_custom_gradient(product, gradient, *given.values())
