"""Column kinds, their encoding, CSV files and the comparison of tables, without training."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import ks_2samp

from keras_gapctl import streams, tables
from keras_gapctl.experiments.tables.scores import score_table

ROWS = np.arange(60)
CLEAN = pd.DataFrame(
    {
        "city": np.array(["Zürich", "NA", "a, b"])[ROWS % 3],
        "zip": np.array(["01234", "90210"])[ROWS % 2],
        "amount": 1000 + ROWS * 1.25,
        "count": pd.Series(ROWS % 7, dtype="Int64").mask(ROWS == 5),
        "day": pd.date_range("2024-01-01", periods=60),
    }
)


def read_text(tmp_path, text, kinds=None, **csv_format):
    path = tmp_path / "table.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return tables.read_csv(path, tables.CsvFormat(**csv_format), kinds)


def to_csv(frame=CLEAN, **options):
    return frame.to_csv(index=False, **options)


@pytest.mark.parametrize(
    ("text", "csv_format"),
    [
        (to_csv(), {}),
        (to_csv(sep="\t", lineterminator="\r\n", na_rep="N/A").encode("utf-8-sig"), {}),
        (to_csv().replace("\n", "\n\n,,,,\n", 3), {}),
        (to_csv().replace("\n", ",\n"), {}),
        (to_csv(date_format="%d.%m.%Y"), {}),
        (to_csv(date_format="%b %d, %Y"), {}),
        (to_csv(date_format="%m/%d/%y"), {"date_format": "%m/%d/%y"}),
        (to_csv(sep=";", decimal=",").encode("cp1252"), {"decimal": ",", "encoding": "cp1252"}),
        (to_csv(float_format="{:,.2f}".format), {"thousands": ","}),
        ("Sales report\n\n" + to_csv(), {"skip_rows": 2}),
    ],
    ids=range(10),
)
def test_a_file_in_any_format_equals_the_clean_table(tmp_path, text, csv_format):
    pd.testing.assert_frame_equal(read_text(tmp_path, text, **csv_format), CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (to_csv().encode("cp1252"), "--encoding"),
        (to_csv(sep=";", decimal=","), "Row 2 of column 'amount' holds '1000,0'.*--decimal"),
        (to_csv(float_format="${:.2f}".format), "remove any units"),
        ("Sales report\n" + to_csv(), "--skip-rows"),
        ("Sales, 2024\n" + to_csv(), "--skip-rows"),
        ("Sales,,,,\n" + to_csv(), "--skip-rows"),
        (to_csv(header=False), "looks like data"),
        (to_csv(CLEAN[:12], date_format="%d/%m/%Y"), "day-first or month-first.*--date-format"),
        (to_csv().replace("1002.5", "see note"), "Row 4 of column 'amount' holds 'see note'"),
        (to_csv().replace("count", "zip"), "Two columns are named 'zip'"),
        (",".join(f"c{index}" for index in range(201)), "the limit is 200"),
        ("", "has no rows"),
    ],
    ids=range(12),
)
def test_an_ambiguous_file_gets_its_cause_and_fix(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path, text)


def test_formulas_are_written_as_text():
    frame = pd.DataFrame({"=a": ["=1+1", "@x", "-", "<=50K", "-1+A1", None], "b": range(-3, 3)})
    tables.write_csv(frame, file := io.StringIO())
    expected = ["'=a,b", "'=1+1,-3", "'@x,-2", "-,-1", "<=50K,0", "'-1+A1,1", ",2"]
    assert file.getvalue().splitlines() == expected


def test_kinds_are_inferred_and_can_be_overridden():
    rows = np.arange(1000)
    frame = pd.DataFrame(
        {
            "number": rows % 300 * 7,
            "row": rows + 5000,
            "customerId": rows % 200,
            "contact": [f"person{row}@example.org" for row in rows],
            "review": [f"This sentence is long enough to be free text, {row % 50}" for row in rows],
            "ZIP code": 10_000 + rows % 500 * 3,
            "town": [f"town {row % 150}" for row in rows],
            "flag": rows % 2 == 0,
        }
    )
    expected = ["number", "identifier", "identifier", "identifier", "text", "code", "code"]
    table = tables.Table(frame)
    assert list(table.kinds.values()) == [*expected, "category"]
    assert list(table.frame) == ["number", "ZIP code", "town", "flag"]
    assert list(tables.Table(frame, {"row": "number", "number": "omit"}).frame)[:2] == [
        "row",
        "ZIP code",
    ]
    for arguments, message in (
        ([frame, {"rows": "number"}], "no column 'rows'"),
        ([frame, {"town": "number"}], "cannot be 'number'"),
        ([frame, None, "town"], "at most 100 values"),
        ([frame[:5]], "20 to 2,000,000 rows"),
        ([frame[["contact"]]], "No column is left"),
        ([frame.assign(number=np.inf)], "Row 0 of column 'number' is inf"),
        ([pd.DataFrame(dict.fromkeys(range(21), rows % 100)).astype(str)], "limit of 2,000"),
    ):
        with pytest.raises(ValueError, match=message):
            tables.Table(*arguments)
    with pytest.raises(ValueError, match=r"Column 'contact' is not numeric.*Synthesizer"):
        streams.load(frame)


@settings(max_examples=30)
@given(
    st.lists(st.none() | st.just(0) | st.integers(-(10**9), 10**9), min_size=20, max_size=80),
    st.sampled_from([1, 100]),
)
def test_any_index_decodes_to_a_valid_cell(values, divisor):
    cells = (
        pd.Series(values, dtype="Int64")
        if divisor == 1
        else pd.Series(values, dtype=float) / divisor
    )
    frame = pd.DataFrame({"x": cells, "y": np.arange(len(cells)) % 2})
    column = tables.Table(frame, {"x": "number"}).columns[0]
    ranks = np.linspace(column.level_count, len(column.values) - 1, 50 * bool(column.rank_shares))
    decoded = column.decode(np.r_[np.arange(column.level_count), ranks])
    assert (decoded.dtype, decoded.hasnans) == (cells.dtype, cells.hasnans)
    present = decoded.dropna()
    assert present.empty or (present.min(), present.max()) == (cells.min(), cells.max())
    assert (present.round(2) == present).all()


def test_the_verdict_names_what_is_wrong():
    def draw_rows(seed):
        random = np.random.default_rng(seed)
        x = random.normal(size=4000)
        kinds = random.choice(["common", "rare"], 4000, p=[0.995, 0.005])
        return pd.DataFrame({"x": x, "y": x + random.normal(0, 0.1, 4000), "kind": kinds})

    real, fresh = draw_rows(0), draw_rows(1)
    columns = tables.Table(real).columns
    for generated, expected in (
        (fresh, "Healthy"),
        (fresh.assign(kind="common"), "Narrow: column 'kind' has lost the value 'rare'"),
        (pd.concat([fresh[:3000], real[:1000]]), "Memorized.*25.0% of the rows are copies"),
        (fresh.assign(y=fresh.y + 1), "Inaccurate.*worst column is 'y'"),
        (fresh.assign(y=fresh.y.to_numpy()[::-1]), "Inaccurate.*of 'x' and 'y'"),
    ):
        verdict = tables.compare_tables(real, generated, columns).verdict
        assert pd.Series([verdict]).str.match(expected).all(), verdict
    distances = tables.compare_tables(real, fresh, columns).distances
    assert distances["x"] == pytest.approx(ks_2samp(real.x, fresh.x).statistic)
    assert distances["kind"] == pytest.approx(
        abs((real.kind == "rare").mean() - (fresh.kind == "rare").mean())
    )


def test_the_benchmark_scores_known_tables():
    train = pd.DataFrame(
        {"x": np.arange(200) % 100, "y": np.where(np.arange(200) % 100 < 50, "a", "b")}
    )
    assert list(score_table(train, train, train, "y").values()) == [0, 100, 0, 1, 1, 1, 1]
    scores = score_table(train, train, train.assign(x=99 - train.x + 0.5 * (train.x == 3)), "y")
    assert (scores["invalid cells"], scores["copies %"], scores["F1 ratio"]) == (2, 0, 0)
