"""One small GAN with a custom `train_step`, as users of each backend write it."""

import keras
from keras import layers, ops

NOISE_SHAPE = 16, 3


class _Gan(keras.Model):
    """The discriminator makes `repeats` updates in a step, from `start_step` on."""

    def __init__(self, penalty=0.0, l1=0.0, start_step=0, repeats=1, **compile_options):
        super().__init__()
        keras.utils.set_random_seed(0)
        self.penalty, self.l1, self.start_step, self.repeats = penalty, l1, start_step, repeats
        self.generator = keras.Sequential(
            [keras.Input((3,)), layers.Dense(2), layers.BatchNormalization(momentum=0.9)]
        )
        self.discriminator = keras.Sequential(
            [keras.Input((2,)), layers.Dense(8, "tanh"), layers.Dense(1)]
        )
        self.seed_generator = keras.random.SeedGenerator(1)
        self.counter = self.add_weight((), "zeros", "int32", trainable=False)
        self.g_optimizer, self.d_optimizer = (
            keras.optimizers.Adam(2e-3),
            keras.optimizers.Adam(2e-3),
        )
        self.g_optimizer.build(self.generator.trainable_weights)
        self.d_optimizer.build(self.discriminator.trainable_weights)
        self.built = True
        self.compile(self.create_optimizer(), **compile_options)

    def create_optimizer(self):
        return None

    def compute_generator_loss(self, fake, scores, real):
        return ops.mean(ops.softplus(-scores)) + self.l1 * ops.mean(ops.abs(fake - real))


class TensorFlowGan(_Gan):
    def train_step(self, real):
        import tensorflow as tf

        noise = keras.random.normal((ops.shape(real)[0], 3), seed=self.seed_generator)
        for _ in range(self.repeats):
            with tf.GradientTape() as tape:
                fake = self.generator(noise, training=True)
                on_real, on_fake = ops.split(self.discriminator(tf.concat([real, fake], 0)), 2)
                d_loss = ops.mean(ops.softplus(-on_real) + ops.softplus(on_fake))
            self.d_optimizer.apply(tape.gradient(d_loss, self.discriminator.trainable_weights))
        with tf.GradientTape() as tape:
            fake = self.generator(noise, training=True)
            g_loss = self.compute_generator_loss(fake, self.discriminator(fake), real)
        self.g_optimizer.apply(tape.gradient(g_loss, self.generator.trainable_weights))
        return {"d_loss": d_loss, "g_loss": g_loss}


class TorchGan(_Gan):
    """Each half of the discriminator's loss has its own `backward`, as in PyTorch's tutorial."""

    def train_step(self, real):
        import torch

        real = ops.convert_to_tensor(real)
        noise = keras.random.normal(NOISE_SHAPE, seed=self.seed_generator)
        fake, d_loss = self.generator(noise, training=True), torch.zeros(())
        for _ in range(self.repeats if self.counter.value >= self.start_step else 0):
            self.zero_grad()
            samples = real.clone().requires_grad_()
            real_loss = ops.softplus(-(scores := self.discriminator(samples))).mean()
            if self.penalty:
                (gradient,) = torch.autograd.grad(scores.sum(), samples, create_graph=True)
                real_loss = real_loss + self.penalty * gradient.square().mean()
            real_loss.backward()
            (fake_loss := ops.softplus(self.discriminator(fake.detach())).mean()).backward()
            d_loss = real_loss + fake_loss
            self.apply_gradients(self.d_optimizer, self.discriminator)
        self.zero_grad()
        (g_loss := self.compute_generator_loss(fake, self.discriminator(fake), real)).backward()
        self.apply_gradients(self.g_optimizer, self.generator)
        self.counter.assign_add(1)
        return {"d_loss": d_loss.detach(), "g_loss": g_loss.detach()}

    @staticmethod
    def apply_gradients(optimizer, net):
        import torch

        with torch.no_grad():
            optimizer.apply([v.value.grad.clone() for v in net.trainable_weights])


class _OptimizerGroup(keras.optimizers.Optimizer):
    """JAX's `fit` passes only the variables of `model.optimizer` to the step."""

    def __init__(self, *members):
        super().__init__(0.0)
        self.members, self.built = members, True

    @property
    def variables(self):
        return [variable for member in self.members for variable in member.variables]


class JaxGan(_Gan):
    def create_optimizer(self):
        return _OptimizerGroup(self.g_optimizer, self.d_optimizer)

    def train_step(self, state, real):
        import jax

        weights, others, slots, metrics = state
        values = dict(zip(map(id, self.non_trainable_variables), others, strict=True))
        weight_count, slot_count = (
            len(self.generator.trainable_weights),
            len(self.g_optimizer.variables),
        )
        g_weights, d_weights = weights[:weight_count], weights[weight_count:]
        g_state = [values[id(variable)] for variable in self.generator.non_trainable_variables]
        step = values[id(self.counter)]
        noise = jax.random.normal(jax.random.key(step), NOISE_SHAPE)

        def generate(weights):
            return self.generator.stateless_call(weights, g_state, noise, training=True)

        def discriminate(weights, samples):
            return self.discriminator.stateless_call(weights, [], samples)[0]

        @jax.value_and_grad
        def differentiate_discriminator(weights, fake):
            loss = ops.mean(ops.softplus(-discriminate(weights, real)))
            if self.penalty:
                gradient = jax.grad(lambda x: discriminate(weights, x).sum())(real)
                loss += self.penalty * ops.mean(gradient**2)
            return loss + ops.mean(ops.softplus(discriminate(weights, fake)))

        @jax.jit
        def update_discriminator(_, carry):
            fake = jax.lax.stop_gradient(generate(g_weights)[0])
            loss, gradients = differentiate_discriminator(carry[0], fake)
            return (*self.d_optimizer.stateless_apply(carry[1], gradients, carry[0]), loss)

        def repeat_updates(carry):
            return jax.lax.fori_loop(0, self.repeats, update_discriminator, carry)

        carry = d_weights, slots[slot_count:], 0.0
        if self.start_step:
            carry = jax.lax.cond(step >= self.start_step, repeat_updates, lambda x: x, carry)
        else:
            carry = repeat_updates(carry)
        d_weights, d_slots, d_loss = carry

        def compute_loss(weights):
            fake, new_state = generate(weights)
            return self.compute_generator_loss(fake, discriminate(d_weights, fake), real), new_state

        (g_loss, new_state), gradients = jax.value_and_grad(compute_loss, has_aux=True)(g_weights)
        g_weights, g_slots = self.g_optimizer.stateless_apply(
            slots[:slot_count], gradients, g_weights
        )
        values |= dict(zip(map(id, self.generator.non_trainable_variables), new_state, strict=True))
        values[id(self.counter)] = step + 1
        state = [*g_weights, *d_weights], list(values.values()), [*g_slots, *d_slots], metrics
        return {"d_loss": d_loss, "g_loss": g_loss}, state


NativeGan = {"tensorflow": TensorFlowGan, "torch": TorchGan, "jax": JaxGan}[keras.backend.backend()]
