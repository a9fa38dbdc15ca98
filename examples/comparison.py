"""Compares fixed rates with the controller, for the examples of games that are not GANs."""

import argparse
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import keras

import keras_gapctl as gapctl

FIXED_RATES = 2e-5, 2e-4, 1e-3, 5e-3
INITIAL_RATES = 2e-5, 5e-3


def create_parser(steps):
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--seeds", type=int, default=3)
    return parser


def compare_rates(build, data, score, name, arguments):
    """Prints `score(model)` after training `build()` on `data` in each way, for each seed."""
    scores = defaultdict(list)
    for seed in range(arguments.seeds):
        keras.utils.set_random_seed(seed)
        model = build()
        model.compile()
        with tempfile.TemporaryDirectory() as directory:
            # Reloading the weights is faster than compiling a new model.
            model.save_weights(start := Path(directory, "start.weights.h5"))
            for method, rates in (("Fixed at", FIXED_RATES), ("Controlled from", INITIAL_RATES)):
                for rate in rates:
                    model.load_weights(start)
                    model.generator_optimizer.learning_rate = rate
                    model.discriminator_optimizer.learning_rate = rate
                    control = [] if method == "Fixed at" else [gapctl.SaddleGapController()]
                    model.fit(
                        data,
                        batch_size=64,
                        steps_per_epoch=arguments.steps,
                        callbacks=control,
                        verbose=0,
                    )
                    scores[f"{method} {rate:g}"].append(score(model))
    print(f"{name}: median (range) of {arguments.seeds} seeds")
    for method, values in scores.items():
        median = statistics.median(values)
        print(f"{method:<22} {median:.3f} ({min(values):.3f}-{max(values):.3f})")
