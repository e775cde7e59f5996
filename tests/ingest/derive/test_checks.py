import polars as pl
import pytest

import ingest
from ingest import LookAheadError
from ingest.derive import custom
from replay import InputError
from replay.times import HOUR, to_ns
from tests.support.helpers import compute_digest, make_bars, read_events
from tests.support.reference_rows import append_rows, make_listing

CALM_CLOSES = [100 + index % 2 / 10 for index in range(30)]


@pytest.fixture(autouse=True)
def _isolate_registry(monkeypatch):
    monkeypatch.setattr(custom, "_REGISTERED", {})


def read_flags(lake):
    """Return each flag's check, bar, hour of release and whether it is a retraction."""
    start = to_ns("2024-01-01")
    return [
        (f.check, (f.ts - start) // HOUR, (f.available_at - start) // HOUR, f.retracted)
        for f in read_events(lake, kinds="flag")
    ]


def test_the_default_thresholds(lake):
    ingest.append(
        lake, "bar", make_bars([*CALM_CLOSES, 80, 100, *[101] * 13], volume=[10.0] * 30 + [2.4] + [10.0] * 14)
    )
    assert read_flags(lake) == [
        ("outlier", 30, 31, False),
        ("bad_print", 30, 33, False),
        ("stale", 43, 44, False),
        ("stale", 44, 45, False),
    ]


def test_a_split_explains_a_jump_from_when_it_is_known(lake):
    ingest.append(lake, "bar", make_bars([*CALM_CLOSES[:24], *CALM_CLOSES[:24], 50]))
    split = pl.DataFrame({"instrument": ["SIM:A"], "action": "split", "ex_date": "2024-01-03", "ratio": 2.0})
    ingest.append(lake, "corporate_action", split, known_at="2024-01-03T05:00")
    assert read_flags(lake) == [("outlier", 48, 49, False), ("outlier", 48, 53, True)]
    ingest.append(lake, "corporate_action", split, known_at="2024-01-01")
    assert read_flags(lake) == []


def test_zero_price_is_an_outlier_and_does_not_mask_later_outliers(lake):
    ingest.append(lake, "bar", make_bars([*CALM_CLOSES, 0, *CALM_CLOSES, 120]))
    assert [bar for check, bar, *_ in read_flags(lake) if check == "outlier"] == [30, 31, 61]


def test_downtime_needs_most_of_the_venue(lake):
    for name in "ABCD":
        ingest.append(lake, "bar", make_bars([1, None, 2], instrument=f"X:{name}"))
    ingest.append(lake, "bar", make_bars([1, 3, 2], instrument="X:E"))
    assert read_flags(lake).count(("downtime", 2, 3, False)) == 4
    ingest.append(lake, "bar", make_bars([1, 3, 2], instrument="X:F"))
    assert {check for check, *_ in read_flags(lake)} == {"gap"}


def test_thresholds_are_lake_settings_and_changing_them_rebuilds_the_flags(cli, lake):
    ingest.append(lake, "bar", make_bars([*CALM_CLOSES, 100.6, None, 100.6]))
    before = compute_digest(lake)
    result = cli(
        "ingest",
        "checks",
        "--set",
        "outlier_sigmas=4",
        "--disable",
        "gap",
        "--disable",
        "downtime",
        "--lake",
        lake,
    )
    assert (result.rows[0]["thresholds"]["outlier_sigmas"], read_flags(lake)) == (
        4,
        [("outlier", 30, 31, False)],
    )
    ingest.configure(lake, enable="gap", thresholds={"outlier_sigmas": 8})
    assert compute_digest(lake) == before
    for setting, cause in (
        ("sigmas=4", "outlier_sigmas"),
        ("window=0", "above 0"),
        ("window=x", "window"),
        ("window", "NAME=VALUE"),
    ):
        assert cause in cli("ingest", "checks", "--set", setting, "--lake", lake).err


def find_spikes(frame):
    return (frame["close"] > 2 * frame["close"].shift(1)) & (frame["close"] > 2 * frame["close"].shift(-1))


@pytest.mark.parametrize(
    "function",
    [
        find_spikes,
        (pl.col("close") > 2 * pl.col("close").shift(1)) & (pl.col("close") > 2 * pl.col("close").shift(-1)),
    ],
)
def test_custom_flag_is_released_after_its_lag(lake, function):
    ingest.append(lake, "bar", pl.concat([make_bars([1, 5, 1, 9]), make_bars([1], instrument="SIM:B")]))
    ingest.register_check("spike", function, lag=1, window=1)
    ingest.configure(lake, enable="spike")
    ingest.append(lake, "bar", make_bars([1], "2024-01-01T04:00"))
    assert read_flags(lake) == [("spike", 1, 3, False), ("spike", 3, 5, False)]


@pytest.mark.parametrize("is_expression", [True, False])
@pytest.mark.parametrize("is_reassignment_first", [True, False])
def test_custom_check_does_not_compare_two_holders_of_a_symbol(lake, is_expression, is_reassignment_first):
    close = pl.col("close")
    for name, condition, lag in (
        ("rise", close > close.shift(1), 0),
        ("differs", close != close.shift(-1), 1),
    ):
        function = (
            condition
            if is_expression
            else lambda frame, condition=condition: frame.select(condition)["close"]
        )
        ingest.register_check(name, function, lag=lag, window=1)
    ingest.configure(lake, enable=["rise", "differs"])
    listings = (
        make_listing("SIM:A", "2024-01-01T02:00", "delisted"),
        make_listing("SIM:A", "2024-01-01T03:00"),
    )
    steps = [
        lambda: ingest.append(lake, "bar", make_bars([1, 1, None, 5, 6])),
        lambda: append_rows(lake, "instrument", *listings),
    ]
    for step in reversed(steps) if is_reassignment_first else steps:
        step()
    assert sorted(read_flags(lake)) == [("differs", 3, 5, False), ("rise", 4, 5, False)]


def test_append_requires_enabled_custom_check_to_be_registered(lake, tmp_path, monkeypatch):
    ingest.register_check("expensive", pl.col("close") > 5, lag=0)
    ingest.configure(lake, enable="expensive")
    custom._REGISTERED.clear()
    with pytest.raises(InputError, match="'expensive' is not registered"):
        ingest.append(lake, "bar", make_bars([9]))
    (tmp_path / "desk_checks.py").write_text(
        'import ingest, polars as pl\ningest.register_check("expensive", pl.col("close") > 5, lag=0)'
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("REPLAY_CHECKS", "desk_checks")
    ingest.append(lake, "bar", make_bars([9]))
    assert read_flags(lake) == [("expensive", 0, 1, False)]


def test_a_check_without_a_lag_or_beyond_it_cannot_be_registered():
    with pytest.raises(InputError, match="declares no lag"):
        ingest.register_check("spike", find_spikes)
    with pytest.raises(LookAheadError, match="looks ahead"):
        ingest.register_check("peek", pl.col("close").shift(-2) > pl.col("close"), lag=1)
    with pytest.raises(LookAheadError, match="window"):
        ingest.register_check("record", pl.col("volume") >= pl.col("volume").cum_max(), lag=0, window=5)


def test_assert_no_lookahead_detects_lookahead():
    ingest.assert_no_lookahead(pl.col("close") / pl.col("close").rolling_mean(20))
    with pytest.raises(LookAheadError):
        ingest.assert_no_lookahead(lambda frame: frame["close"] / frame["close"].mean())


def test_sparse_series_is_evaluated_on_its_full_window(lake):
    """The last return is large relative to recent ones; only A has low volatility in the older bars too."""
    for name, distant in (("SIM:A", CALM_CLOSES * 5), ("OTHER:B", [100, 110] * 75)):
        sparse = [price for close in (*distant, *CALM_CLOSES[:16]) for price in (close, *[None] * 9)]
        ingest.append(lake, "bar", make_bars(sparse, instrument=name))
        ingest.append(
            lake, "bar", make_bars([102], to_ns("2024-01-01") + len(sparse) * HOUR, instrument=name)
        )
    outliers = [
        (flag.instrument, flag.ts) for flag in read_events(lake, kinds="flag") if flag.check == "outlier"
    ]
    assert outliers == [("SIM:A", to_ns("2024-01-01") + 1_660 * HOUR)]


def test_stale_run_is_found_beyond_the_prefilter_window(lake):
    ingest.append(lake, "bar", make_bars([price for _ in range(11) for price in (5, *[None] * 19)]))
    ingest.append(lake, "bar", make_bars([5], to_ns("2024-01-01") + 220 * HOUR))
    assert [flag for flag in read_flags(lake) if flag[0] == "stale"] == [("stale", 220, 221, False)]
