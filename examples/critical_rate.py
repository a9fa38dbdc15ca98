"""A schedule whose peak is about 100 times too high, with and without control.

Run it, then `tensorboard --logdir logs/critical_rate` to see the scheduled and the applied rate.
"""

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_gapctl as gapctl

images, labels = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(images / 16, labels, random_state=0)
schedule = keras.optimizers.schedules.CosineDecay(0.0, 420, warmup_target=50.0, warmup_steps=10)


def measure_accuracy(optimizer, callbacks=()):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")]
    )
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(x, y, epochs=10, callbacks=list(callbacks), verbose=0)
    return model.evaluate(x_test, y_test, verbose=0)[1]


print(f"The schedule alone:  {measure_accuracy(keras.optimizers.SGD(schedule)):.1%}")
control = gapctl.CriticalRateController(schedule), gapctl.Dashboard("logs/critical_rate")
print(f"With the controller: {measure_accuracy(keras.optimizers.SGD(), control):.1%}")
