"""A GAN with a custom `train_step` for Keras' PyTorch backend, in the shape of Keras' guide."""

from typing import Any

import keras
import torch
from keras import ops


class TorchGan(keras.Model):
    def __init__(self, generator: keras.Model, discriminator: keras.Model) -> None:
        super().__init__()
        self.generator, self.discriminator = generator, discriminator
        self.seeds, self.built = keras.random.SeedGenerator(1337), True
        self.compile()
        self.d_optimizer, self.g_optimizer = (keras.optimizers.Adam(2e-4, 0.5) for _ in range(2))

    def train_step(self, data: Any) -> dict[str, Any]:
        real = ops.convert_to_tensor(keras.utils.unpack_x_y_sample_weight(data)[0])
        ones, shape = ops.ones((len(real), 1)), (len(real), self.generator.input_shape[1])
        fake = self.generator(keras.random.normal(shape, seed=self.seeds))
        samples, labels = torch.cat([fake.detach(), real]), torch.cat([ones, 0 * ones])
        d_loss = self._minimize(samples, labels, self.discriminator, self.d_optimizer)
        fake = self.generator(keras.random.normal(shape, seed=self.seeds))
        g_loss = self._minimize(fake, 0 * ones, self.generator, self.g_optimizer)
        return {"d_loss": d_loss, "g_loss": g_loss}

    def _minimize(self, samples: Any, labels: Any, net: keras.Model, optimizer: Any) -> Any:
        self.zero_grad()
        loss = keras.losses.binary_crossentropy(labels, self.discriminator(samples)).mean()
        loss.backward()
        with torch.no_grad():
            optimizer.apply([v.value.grad for v in net.trainable_weights], net.trainable_weights)
        return loss.detach()
