"""Scores of a synthetic table. They use none of the product's code, which they check."""

import numpy as np
import pandas as pd
from scipy.stats import ks_2samp
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import f1_score, roc_auc_score

_COMMON_SHARE = 0.01


def score_table(
    train: pd.DataFrame, test: pd.DataFrame, synthetic: pd.DataFrame, target: str
) -> dict[str, float]:
    """The distance and the classifier's scores are on `test`. The others refer to `train`."""
    ratios = pd.concat(_compute_share_ratios(train[name], synthetic[name]) for name in train)
    scores = [_score_classifier(rows, train, test, target) for rows in (synthetic, train)]
    f1_ratio, auc_ratio = np.divide(scores[0], scores[1])
    return {
        "invalid cells": sum(_count_invalid(train[name], synthetic[name]) for name in train),
        "copies %": 100 * len(synthetic.merge(train.drop_duplicates())) / len(synthetic),
        "distance": np.mean([_compute_distance(test[name], synthetic[name]) for name in train]),
        "lowest share": ratios.min(),
        "highest share": ratios.max(),
        "F1 ratio": f1_ratio,
        "AUC ratio": auc_ratio,
    }


def _count_invalid(real: pd.Series, cells: pd.Series) -> int:
    if pd.api.types.is_numeric_dtype(real):
        is_valid = cells.between(real.min(), real.max())
        is_valid &= (cells % 1 == 0) | (real.dropna() % 1 != 0).any()
    else:
        is_valid = cells.isin(real.dropna())
    return int((~(is_valid | (cells.isna() & real.hasnans))).sum())


def _compute_shares(cells: pd.Series) -> pd.Series:
    cells = cells.astype(float) if pd.api.types.is_numeric_dtype(cells) else cells
    return cells.value_counts(normalize=True, dropna=False)


def _compute_distance(real: pd.Series, cells: pd.Series) -> float:
    if pd.api.types.is_numeric_dtype(real):
        return ks_2samp(real.dropna(), cells.dropna(), method="asymp").statistic
    return _compute_shares(real).sub(_compute_shares(cells), fill_value=0).abs().sum() / 2


def _compute_share_ratios(real: pd.Series, cells: pd.Series) -> pd.Series:
    shares = _compute_shares(real)
    common = shares[shares >= _COMMON_SHARE]
    return (_compute_shares(cells).reindex(common.index, fill_value=0) / common).reset_index(
        drop=True
    )


def _score_classifier(
    rows: pd.DataFrame, train: pd.DataFrame, test: pd.DataFrame, target: str
) -> tuple[float, float]:
    """The macro F1 and the mean one-vs-rest ROC AUC of gradient boosting trained on `rows`."""

    def encode_features(frame: pd.DataFrame) -> pd.DataFrame:
        features = frame.drop(columns=target)
        for name in train.drop(columns=target).select_dtypes(exclude="number"):
            known = pd.CategoricalDtype(train[name].dropna().unique())
            features[name] = frame[name].where(frame[name].isin(known.categories)).astype(known)
        return features

    model = HistGradientBoostingClassifier(random_state=0).fit(encode_features(rows), rows[target])
    predicted = model.predict_proba(encode_features(test))[:, : len(model.classes_)]
    probabilities = pd.DataFrame(predicted, columns=model.classes_)
    expected = pd.get_dummies(test[target])
    return (
        f1_score(test[target], probabilities.idxmax(axis=1), average="macro"),
        roc_auc_score(expected, probabilities.reindex(columns=expected.columns, fill_value=0)),
    )
