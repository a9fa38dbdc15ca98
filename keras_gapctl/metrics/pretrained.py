"""Features of photographs from a pretrained network, which is downloaded from Hugging Face."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import keras
import numpy as np
from keras import layers
from numpy.typing import ArrayLike

REPOSITORIES = {"resnet18": "timm/resnet18.a1_in1k"}
_SIDE, _BATCH = 64, 100
_IMAGENET_MEAN, _IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


class Pretrained:
    """Maps images to the 512 pooled features of an ImageNet classifier, which sees them at 64x64.

    Args:
        name: "resnet18".
        value_range: The values of black and of white.
    """

    def __init__(self, name: str = "resnet18", value_range: tuple[float, float] = (-1, 1)) -> None:
        if name not in REPOSITORIES:
            raise ValueError(
                f"Unknown extractor {name!r}. Pass one of {list(REPOSITORIES)}, or a function "
                "from samples to features."
            )
        self._net, self._range = _download_model(REPOSITORIES[name]), value_range

    def __call__(self, images: ArrayLike) -> np.ndarray:
        images, (black, white) = np.asarray(images, np.float32), self._range
        images = images[..., None] if images.ndim == 3 else images
        if images.ndim == 4 and images.shape[1] in (1, 3) and images.shape[3] not in (1, 3):
            images = np.moveaxis(images, 1, -1)
        if images.ndim != 4 or images.shape[3] not in (1, 3):
            raise ValueError(
                "A pretrained extractor needs grey or RGB images. "
                f"Received samples of shape {images.shape[1:]}."
            )
        shares = np.clip((images - black) / (white - black), 0, 1)
        inputs = ((shares - _IMAGENET_MEAN) / _IMAGENET_STD).astype(np.float32)
        chunks = (inputs[at : at + _BATCH] for at in range(0, len(inputs), _BATCH))
        # Uncompiled: on a CPU, XLA is twenty times slower at the last layers' 2x2 images.
        return np.concatenate([keras.ops.convert_to_numpy(self._net(chunk)) for chunk in chunks])


@cache
def _download_model(repository: str) -> keras.Model:
    from huggingface_hub import hf_hub_download  # slow to import
    from safetensors.numpy import load_file

    try:
        path = hf_hub_download(repository, "model.safetensors")
    except OSError as error:
        raise ConnectionError(
            f"Cannot download {repository} from Hugging Face, and it is not cached. Connect once, "
            "or leave out `extractor` to use a classifier that is trained on your data."
        ) from error
    return build_resnet(load_file(path))


def build_resnet(weights: Mapping[str, np.ndarray]) -> keras.Model:
    """A ResNet of two-layer blocks up to its pooling, from weights under PyTorch's usual names."""
    options = {"dtype": "float32", "data_format": "channels_last"}  # whatever Keras' defaults are

    def convolve(x: Any, convolution: str, norm: str, stride: int = 1) -> Any:
        """The batch normalisation is folded into the kernel."""
        kernel = weights[f"{convolution}.weight"].transpose(2, 3, 1, 0)
        gain = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        bias = weights[f"{norm}.bias"] - gain * weights[f"{norm}.running_mean"]
        layer = layers.Conv2D(len(bias), len(kernel), stride, kernel_initializer="zeros", **options)
        x = layer(layers.ZeroPadding2D(len(kernel) // 2, **options)(x))
        layer.set_weights([kernel * gain, bias])
        return x

    images = keras.Input((None, None, 3), dtype="float32")
    x = keras.ops.relu(
        convolve(
            layers.Resizing(_SIDE, _SIDE, antialias=True, **options)(images), "conv1", "bn1", 2
        )
    )
    x = layers.MaxPooling2D(3, 2, **options)(layers.ZeroPadding2D(1, **options)(x))
    suffix = ".conv1.weight"
    for block in sorted(name.removesuffix(suffix) for name in weights if name.endswith(suffix)):
        shortcut, stride = x, 1
        if f"{block}.downsample.0.weight" in weights:
            shortcut, stride = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", 2), 2
        x = keras.ops.relu(convolve(x, f"{block}.conv1", f"{block}.bn1", stride))
        x = keras.ops.relu(shortcut + convolve(x, f"{block}.conv2", f"{block}.bn2"))
    return keras.Model(images, layers.GlobalAveragePooling2D(**options)(x))
