"""Fit CTGAN or TVAE at its defaults, and write as many rows as it was given.

Usage: python baseline.py {ctgan,tvae} TRAIN.csv SYNTHETIC.csv SEED

This script runs in the `ctgan` package's own environment, so it imports nothing from gapctl.
"""

import sys

import ctgan
import numpy as np
import pandas as pd


def synthesize_rows(method: str, train: pd.DataFrame, seed: int) -> pd.DataFrame:
    """The package refuses missing numbers and returns unbounded floats, so both are handled here.

    A missing number becomes the median and a flag. Generated numbers are clipped to the training
    range, and rounded in integer columns.
    """
    numeric = train.select_dtypes("number")
    flags = numeric.isna().loc[:, numeric.isna().any()].add_suffix(" is missing")
    filled = train.fillna(numeric.median()).fillna("").join(flags)
    model = {"ctgan": ctgan.CTGAN, "tvae": ctgan.TVAE}[method]()
    np.random.seed(seed)  # noqa: NPY002 - the package's column transforms use the global state
    model.set_random_state(seed)
    model.fit(filled, [name for name in filled if name not in numeric])
    rows = model.sample(len(train))
    for name, column in numeric.items():
        rows[name] = rows[name].clip(column.min(), column.max())
        if (column.dropna() % 1 == 0).all():
            rows[name] = rows[name].round()
        if f"{name} is missing" in flags:
            rows[name] = rows[name].mask(rows[f"{name} is missing"].astype(bool))
    return rows[train.columns]


if __name__ == "__main__":
    method, source, output, seed = sys.argv[1:]
    synthesize_rows(method, pd.read_csv(source), int(seed)).to_csv(output, index=False)
