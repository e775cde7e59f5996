"""Compares the feature tables with a row-by-row reference implementation."""

import math
import random
import statistics
from itertools import pairwise

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import ingest
import replay
from ingest.pipeline import bar_source, run_pipeline
from replay import InputError
from replay.times import DAY, to_ns, to_text
from tests.support.helpers import make_bars

START = to_ns("2024-01-01")
CUSTOM = {"above_mean": pl.col("close") / pl.col("close").rolling_mean(30)}


def run_silver(lake, first="2024-01-01", last="2024-12-31", data_type="stocks_daily", **options):
    return run_pipeline(lake, data_type, first, last, skip_ingest=True, skip_convert=True, **options)


def read_table(report):
    return pl.read_parquet(report.silver).sort("instrument", "ts", "revision")


def generate_history(seed):
    """Sparse, late, revised and retracted bars; splits and a rename, some known late; a reused ticker."""
    draw, prints = random.Random(seed), []
    for name, days, presence in (
        ("A", range(90), 1),
        ("B", range(90), 0.5),
        ("X", range(90), 0.9),
        ("Y", range(50, 90), 1),
    ):
        for day in days:
            known = START + (day + 1 + (draw.random() < 0.05) * draw.randint(1, 30)) * DAY
            for revision in range((draw.random() < presence) * draw.choice([1] * 12 + [2])):
                close, retracted = draw.randint(50, 99), revision > 0 and draw.random() < 0.3
                prices = {"open": close - 1.0, "high": close + 2.0, "low": close - 3.0, "close": float(close)}
                stamps = {
                    "ts": START + day * DAY,
                    "available_at": known + revision * draw.randint(1, 40) * DAY,
                }
                sizes = {"volume": float(draw.randint(1, 900)), "trades": draw.randint(1, 9)}
                prints.append({"instrument": f"SIM:{name}", "retracted": retracted} | stamps | prices | sizes)

    def add_event(name, day, **fields):
        stamps = {"ts": START + day * DAY, "available_at": START + (day + draw.choice([-5, 0, 4, 9])) * DAY}
        return {"instrument": f"SIM:{name}"} | stamps | fields

    splits = [
        add_event(name, draw.randint(25, 70), action="split", ratio=ratio)
        for name, ratio in zip("AABX", [0.75, 1.3, 1.4, 1.25], strict=True)
    ]
    splits = list({(split["instrument"], split["ts"]): split for split in splits}.values())
    return {
        "bar": prints,
        "corporate_action": splits,
        "instrument": [add_event("Y", 50, state="renamed", previous_id="SIM:X")],
    }


def append_history(lake, rows, keep=lambda row: True):
    for kind, records in rows.items():
        if kept := list(filter(keep, records)):
            ingest.append(lake, kind, pl.DataFrame(kept), timeframe="1d" if kind == "bar" else None)


def compute_expected_features(rows, bar):
    known = {
        kind: [row for row in records if row["available_at"] <= bar["available_at"]]
        for kind, records in rows.items()
    }

    def get_company(row):
        time = min(row["ts"], row["available_at"] - 1) if "ratio" in row else row["ts"]
        renamed = any(row["instrument"] == "SIM:X" and time < rename["ts"] for rename in known["instrument"])
        return "SIM:Y" if renamed else row["instrument"]

    def compute_ratio(row):
        splits = [split for split in known["corporate_action"] if get_company(split) == get_company(bar)]
        return math.prod(split["ratio"] for split in splits if row["ts"] < split["ts"] <= bar["ts"])

    latest = {
        row["ts"]: row
        for row in known["bar"]
        if get_company(row) == get_company(bar) and row["ts"] <= bar["ts"]
    }
    series = [row for _, row in sorted(latest.items()) if not row["retracted"]][-30:]
    closes, volumes = (
        [row["close"] / compute_ratio(row) for row in series],
        [row["volume"] * compute_ratio(row) for row in series],
    )
    steps = [math.log(new / old) for old, new in pairwise(closes)]
    return {
        f"return_{n}": math.log(closes[-1] / closes[-1 - n]) if len(closes) > n else None for n in (1, 5, 20)
    } | {
        "open_to_close": 1 / bar["open"],
        "range": 5,
        "range_ratio": 5 / bar["close"],
        "typical_price": bar["close"] - 1 / 3,
        "volume_ratio": volumes[-1] / statistics.fmean(volumes[-20:]) if len(series) >= 20 else None,
        "volatility": statistics.stdev(steps[-20:]) if len(steps) >= 20 else None,
        "mean_trade_size": bar["volume"] / bar["trades"],
        "above_mean": closes[-1] / statistics.fmean(closes) if len(series) == 30 else None,
    }


@pytest.mark.parametrize("seed", range(3))
def test_features_match_their_point_in_time_definitions(lake, seed):
    rows = generate_history(seed)
    append_history(lake, rows)
    found = read_table(run_silver(lake, features=CUSTOM)).with_columns(
        pl.col("ts", "available_at").to_physical()
    )
    by_event = {(row["instrument"], row["ts"], row["available_at"]): row for row in found.to_dicts()}
    assert len(found) == len(rows["bar"])
    for bar in rows["bar"]:
        row = by_event[bar["instrument"], bar["ts"], bar["available_at"]]
        expected = (
            {"return_1": None}
            if bar["retracted"]
            else compute_expected_features(rows, bar) | {"close": bar["close"]}
        )
        assert {name: row[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(2))
def test_features_are_independent_of_later_events_and_run_boundaries(tmp_path, monkeypatch, seed):
    rows, draw = generate_history(seed), random.Random(seed)
    append_history(tmp_path / "whole", rows)
    whole = read_table(run_silver(tmp_path / "whole"))

    monkeypatch.setattr(bar_source, "CHUNK_ROWS", 200)
    growing, reached = tmp_path / "growing", 0
    for day in [*sorted(draw.sample(range(30, 90), 3)), 200]:
        cut = START + day * DAY
        append_history(growing, rows, lambda row: reached < row["available_at"] <= cut)  # noqa: B023
        known = whole.filter(pl.col("available_at").to_physical() <= cut)
        assert_frame_equal(read_table(run_silver(growing)), known, check_exact=True)
        reached = cut

    backwards = tmp_path / "backwards"
    for part in (
        {"bar": [row for row in rows["bar"] if row["ts"] >= START + 60 * DAY]},
        {"bar": rows["bar"]},
        rows,
    ):
        append_history(backwards, part)
        report = run_silver(backwards)
    assert_frame_equal(read_table(report), whole, check_exact=True)


def generate_split_history(seed):
    """Splits of 4 near which a price can be stale, late or revised, so that their checks change."""
    draw, bars, splits = random.Random(seed), [], []
    for name in "ABCDEF":
        ex_day, row = draw.randint(3, 5), {"instrument": f"SIM:{name}"}
        known = START + (ex_day + draw.choice([-1, -1, 2])) * DAY
        splits.append(
            row | {"ts": START + ex_day * DAY, "available_at": known, "action": "split", "ratio": 4}
        )
        for day in range(8):
            delay = draw.choice([0, 0, 0, 2, 3]) * (day > 0)
            for revision in range(draw.choice([1, 1, 1, 2, 3])):
                close = (25 if day >= ex_day and draw.random() < 0.5 else 100) + day + revision / 10
                times = {
                    "ts": START + day * DAY,
                    "available_at": START + (day + 1 + delay + 2 * revision) * DAY,
                }
                bars.append(row | times | dict.fromkeys(["open", "high", "low", "close"], close))
    return {"corporate_action": splits, "bar": bars}


@pytest.mark.filterwarnings("ignore::replay.ReplayWarning")
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_splits_are_checked_as_of_each_row_in_fresh_and_incremental_runs(tmp_path, seed):
    rows = generate_split_history(seed)
    append_history(tmp_path / "whole", rows)
    whole = read_table(run_silver(tmp_path / "whole"))
    lake, key = replay.Lake(tmp_path / "whole"), ["instrument", "ts"]
    for (as_of,), found in whole.group_by("available_at"):
        bars = lake.read("bar", as_of=as_of, adjust="splits")
        expected = bars.select(*key, return_1=pl.col("close").log().diff().over("instrument"))
        # A read also applies the splits after a row's `ts`, and a feature does not.
        found = found.filter(pl.col("ts").to_physical() >= START + 5 * DAY).select(*key, "return_1")
        found = found.join(bars.drop_nulls("close"), key, how="semi")
        assert_frame_equal(found, expected.join(found, key, how="semi"), check_row_order=False)

    for column, days in (("available_at", [5, 6, 7, 9, 30]), ("ts", [3, 4, 5, 8])):
        for first, last in pairwise([-1, *days]):
            bounds = range(START + first * DAY + 1, START + last * DAY + 1)
            append_history(tmp_path / column, rows, lambda row: row[column] in bounds)  # noqa: B023
            known = whole.filter(pl.col("available_at").to_physical() < bounds.stop)
            table = read_table(run_silver(tmp_path / column))
            assert column == "ts" or table.equals(known)
        assert_frame_equal(table, whole, check_exact=True)


def test_late_row_is_recomputed_when_a_later_bar_that_it_knew_is_imported(lake):
    def append_bar(day, close, known_day):
        bar = make_bars([close], to_text(START + day * DAY), "1d", "SIM:A")
        ingest.append(lake, "bar", bar.with_columns(available_at=START + known_day * DAY))

    split = {"instrument": "SIM:A", "ts": START + DAY, "action": "split", "ratio": 4}
    ingest.append(lake, "corporate_action", pl.DataFrame([split]))
    for arguments in ((0, 100, 1), (1, 100, 5), (1, 25, 6)):
        append_bar(*arguments)
    assert read_table(run_silver(lake))["return_1"].to_list() == [None, None, 0]
    append_bar(2, 25, 3)
    assert read_table(run_silver(lake))["return_1"].to_list() == pytest.approx([None, math.log(4), 0, 0])


def test_daily_run_or_correction_computes_one_day(tmp_path, lake):
    sessions = pl.date_range(pl.date(2024, 3, 1), pl.date(2024, 3, 28), eager=True)
    sessions = sessions.filter(sessions.dt.weekday() < 6)
    frame = make_bars(range(50, 70), timeframe="1d", instrument="US:A").with_columns(ts=sessions)
    for day in sessions[:12]:
        ingest.append(lake, "bar", frame.filter(ts=day))
        assert run_silver(lake, day, day).enriched_days == 1
    assert run_silver(lake).enriched_days == 0

    ingest.append(lake, "bar", frame.slice(2, 1).with_columns(close=40.0))
    report = run_silver(lake, sessions[11], sessions[11])
    assert report.enriched_days == 1
    rows = read_table(report).slice(2, 3)
    assert rows.select("revision", "close").rows() == [(0, 52), (1, 40), (0, 53)]
    assert rows["return_1"].exp().to_list() == pytest.approx([52 / 51, 40 / 51, 53 / 52])

    (report.silver / "2024-03-04.parquet").unlink()
    assert run_silver(lake).enriched_days == 1
    assert_frame_equal(
        read_table(report), read_table(run_silver(lake, out=tmp_path / "afresh")), check_exact=True
    )


def test_lookback_precedes_the_range_and_vwap_resets_each_session(lake):
    for start, closes in (("2024-03-08T20:58", [10, 20]), ("2024-03-11T13:30", [30, 40])):
        ingest.append(lake, "bar", make_bars(closes, start, "1m", "US:A", pl.Series([1.0, 3.0])))
    rows = read_table(run_silver(lake, "2024-03-11", "2024-03-11", "stocks_minute"))
    assert rows["vwap"].to_list() == [30, 37.5]
    assert rows["return_1"].to_list() == pytest.approx([math.log(30 / 20), math.log(40 / 30)])
    assert to_text(rows["available_at"].to_physical()[0]) == "2024-03-11T13:31:00Z"


def test_time_based_feature_is_checked_at_the_real_bar_length(lake, tmp_path):
    close, ts = pl.col("close"), pl.col("ts")
    ingest.append(lake, "bar", make_bars(range(1, 2 * 1440), timeframe="1m"))
    with pytest.raises(InputError, match="looks ahead"):
        run_silver(lake, data_type="stocks_minute", features={"top": close.max().over(ts.dt.truncate("1h"))})
    options = {"data_type": "stocks_minute", "features": {"mean": close.rolling_mean_by("ts", "20h")}}
    run_silver(lake, last="2024-01-01", **options)
    assert read_table(run_silver(lake, **options))["mean"][1440] == statistics.mean(range(242, 1442))

    ingest.append(tmp_path / "daily", "bar", make_bars(range(1, 101), timeframe="1d"))
    quarterly = run_silver(tmp_path / "daily", features={"mean": close.rolling_mean_by("ts", "90d")})
    assert read_table(quarterly)["mean"][-1] == statistics.mean(range(11, 101))


def test_moneyness_uses_the_last_close_that_was_known(lake):
    days = ["2024-03-04", "2024-03-05", "2024-03-06"]
    for name, closes in (("US:SPY", [400, 440, 230]), ("OPRA:SPY240315P00200000", [1, 2, 3])):
        frame = make_bars(closes, timeframe="1d", instrument=name).with_columns(ts=pl.Series(days))
        ingest.append(lake, "bar", frame, source="polygon")
    split = {"instrument": "US:SPY", "ts": days[2], "action": "split", "ratio": 2}
    ingest.append(lake, "corporate_action", pl.DataFrame([split]))
    rows = read_table(run_silver(lake, data_type="options_daily"))
    # The day's own stock bar comes at 20:00, four hours after the option's.
    assert rows["moneyness"].to_list() == [None, 2.0, 1.1]
    assert rows["days_to_expiry"].to_list() == [11, 10, 9]
    assert rows.select("underlying", pl.col("expiry").cast(str), "right", "strike").row(0) == (
        "SPY",
        "2024-03-15",
        "put",
        200,
    )

    earlier = make_bars([300], timeframe="1d", instrument="US:SPY").with_columns(ts=pl.lit("2024-03-01"))
    ingest.append(lake, "bar", earlier)
    assert read_table(run_silver(lake, data_type="options_daily"))["moneyness"][0] == 1.5


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"next": pl.col("close").shift(-1)}, "'next' looks ahead"),
        ({"scaled": pl.col("close") / pl.col("close").mean()}, "'scaled' looks ahead"),
        ({"filled": pl.col("volume").backward_fill()}, "'filled' looks ahead"),
        ({"ever": pl.col("volume").cum_sum()}, "more than the limit of 1,500 earlier bars"),
        ({"typo": pl.col("clse")}, "'typo' cannot be computed.*clse"),
        ({"close": pl.col("open")}, "cannot name a feature"),
        ({"a/b": pl.col("open")}, "cannot name a feature"),
        ({"one": 1}, "not a Polars expression"),
    ],
)
def test_invalid_feature_raises_before_any_write(lake, features, message):
    with pytest.raises(InputError, match=message):
        run_silver(lake, features=features)
    assert not lake.exists()
