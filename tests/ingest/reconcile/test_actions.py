import polars as pl
import pytest

import ingest
import replay
from ingest.undo import undo
from replay.backtest import backtest
from tests.support.helpers import make_bars, read_events

SPLIT = {"action": "split", "ratio": 2.0}
DIVIDEND = {"action": "dividend", "amount": 50.0}


def append_actions(lake, *actions):
    rows = [{"instrument": "SIM:A", "ts": "2024-01-03"} | action for action in actions]
    return ingest.append(lake, "corporate_action", pl.DataFrame(rows))


@pytest.mark.parametrize(
    ("detailed", "plain"),
    [
        (SPLIT | {"action_id": "E1", "announced": "2024-01-01"}, SPLIT),
        (DIVIDEND | {"action_id": "E1"}, DIVIDEND),
        (DIVIDEND | {"subtype": "special", "source": "a"}, DIVIDEND | {"source": "b"}),
    ],
)
def test_action_under_two_ids_applies_once_in_either_order(tmp_path, detailed, plain):
    for name, actions in {
        "a": [detailed, plain, plain],
        "b": [plain, detailed, plain],
        "c": [detailed],
    }.items():
        ingest.append(tmp_path / name, "bar", make_bars([100, 100, 50, 50], timeframe="1d"))
        for action in actions:
            append_actions(tmp_path / name, action)
        read = replay.Lake(tmp_path / name).read("bar", as_of="now", adjust="all")
        assert read["close"].to_list() == [50] * 4
    assert read_events(tmp_path / "a") == read_events(tmp_path / "b") == read_events(tmp_path / "c")


@pytest.mark.parametrize("step", [1, -1])
def test_equal_regular_and_special_dividends_of_one_source_are_both_kept(lake, step):
    both = [DIVIDEND | {"subtype": subtype, "source": "a"} for subtype in ("regular", "special")]
    for actions in [both, [DIVIDEND | {"source": "b"}]][::step] * 2:
        append_actions(lake, *actions)
    assert sorted(event.subtype for event in read_events(lake)) == ["regular", "special"]


def read_adjusted_closes(lake, **options):
    return replay.Lake(lake).read("bar", as_of="now", adjust="all", **options)["close"].to_list()


@pytest.mark.parametrize(("amount", "is_reported"), [(3.2901, False), (3.4, True)])
@pytest.mark.parametrize("batches", [[[0], [1]], [[1], [0]], [[0, 1]], [[0], [1], [0], [1]]])
def test_two_sources_amounts_for_one_ex_date_are_one_dividend(lake, amount, is_reported, batches):
    dividends = [
        DIVIDEND | {"amount": 3.29, "source": "a", "action_id": "A1", "announced": "2023-12-01"},
        DIVIDEND | {"amount": amount, "source": "b", "action_id": "B1", "announced": "2023-12-02"},
    ]
    reports = [append_actions(lake, *(dividends[index] for index in batch)) for batch in batches]
    assert [(event.source, event.amount) for event in read_events(lake)] == [("a", 3.29)]
    assert ("3.29 from a and 3.4 from b" in str(reports[-1])) == is_reported
    assert ("conflict" in str(reports[-1])) == is_reported


@pytest.mark.parametrize("step", [1, -1])
def test_two_sources_ratios_for_one_ex_date_are_one_split(lake, step):
    splits = [
        SPLIT | {"ratio": 1 / 3, "source": "a", "action_id": "A1"},
        SPLIT | {"ratio": 0.333, "source": "b"},
    ]
    for action in splits[::step]:
        append_actions(lake, action)
    assert [event.ratio for event in read_events(lake)] == [1 / 3]


def test_regular_and_special_dividends_from_two_sources_are_both_kept(lake):
    append_actions(lake, DIVIDEND | {"amount": 1.0, "source": "a"})
    append_actions(lake, DIVIDEND | {"amount": 5.0, "source": "b", "subtype": "special"})
    assert [event.amount for event in read_events(lake)] == [1, 5]


@pytest.mark.parametrize("ratios", [(2.0, 2.0), (5.0, 2.0)])
def test_two_splits_on_one_ex_date_need_action_ids_and_then_multiply(lake, ratios):
    ingest.append(lake, "bar", make_bars([1000, 1000, 1000 / ratios[0] / ratios[1]], timeframe="1d"))
    splits = [SPLIT | {"ratio": ratio} for ratio in ratios]
    with pytest.raises(replay.InputError, match=r"2 splits of SIM:A .* 2024-01-03.* action_id"):
        append_actions(lake, *splits)
    for _ in range(2):
        append_actions(lake, splits[0] | {"action_id": "split"}, splits[1] | {"action_id": "bonus"})
    assert read_adjusted_closes(lake) == [1000 / ratios[0] / ratios[1]] * 3


def test_different_dividends_on_one_ex_date_need_action_ids_but_a_repeated_row_does_not(lake):
    with pytest.raises(replay.InputError, match="action_id"):
        append_actions(lake, DIVIDEND, DIVIDEND | {"amount": 1.0})
    append_actions(lake, DIVIDEND, DIVIDEND)
    assert [event.amount for event in read_events(lake)] == [50]


def test_both_splits_of_an_ex_date_are_dropped_if_they_are_listed_again_later(lake):
    append_actions(
        lake,
        *(SPLIT | {"action_id": f"{day}{name}", "ts": f"2024-01-0{day}"} for day in "38" for name in "ab"),
    )
    assert [event.action_id for event in read_events(lake)] == ["8a", "8b"]


@pytest.mark.parametrize(("ratio", "close"), [(1.4, 100), (2.0, 65), (0.1, 400)])
def test_small_split_or_partial_price_step_is_accepted(lake, ratio, close):
    ingest.append(lake, "bar", make_bars([100, 100, close], timeframe="1d"))
    append_actions(lake, SPLIT | {"ratio": ratio})
    assert read_adjusted_closes(lake) == pytest.approx([100 / ratio, 100 / ratio, close])


def test_preadjusted_append_ignores_splits_and_never_mixes_with_raw_bars(lake):
    append_actions(lake, SPLIT | {"ratio": 4.0})
    ingest.append(lake, "bar", make_bars([100, 101, 104, 106.5], timeframe="1d"), preadjusted=True)
    assert read_adjusted_closes(lake) == [100, 101, 104, 106.5]
    orders = pl.DataFrame({"time": ["2023-12-31T23:00Z"], "instrument": "SIM:A", "quantity": 1.0})
    result = backtest(replay.Lake(lake), orders, start="2023-12-31", end="2024-01-06", cash=100)
    assert result.equity["equity"][-1] == pytest.approx(106.5)
    with pytest.raises(replay.InputError, match="holds SIM:A as preadjusted"):
        ingest.append(lake, "bar", make_bars([107], "2024-01-05", "1d"))


def test_stored_bars_become_preadjusted_with_replace(lake):
    frame = make_bars([100, 101, 104], timeframe="1d")
    ingest.append(lake, "bar", frame)
    ingest.append(lake, "bar", frame, preadjusted=True, replace=True)
    append_actions(lake, SPLIT)
    assert read_adjusted_closes(lake) == [100, 101, 104]


def test_preadjusted_append_of_trades_raises_input_error(lake):
    trades = pl.DataFrame({"instrument": "SIM:A", "ts": ["2024-01-01T10:00Z"], "price": 100.0, "size": 1.0})
    with pytest.raises(replay.InputError, match=r"preadjusted=True .* kind='trade'"):
        ingest.append(lake, "trade", trades, preadjusted=True)


def read_dividends(lake):
    return [(event.source, event.amount) for event in read_events(lake, kinds="corporate_action")]


@pytest.mark.parametrize(("amount", "is_reported"), [(3.29, False), (3.2901, False), (3.4, True)])
@pytest.mark.parametrize("step", [1, -1])
def test_two_sources_without_ids_in_one_frame_give_one_dividend(lake, amount, is_reported, step):
    rows = [DIVIDEND | {"amount": 3.29, "source": "a"}, DIVIDEND | {"amount": amount, "source": "b"}]
    report = append_actions(lake, *rows[::step])
    assert [amount for _, amount in read_dividends(lake)] == [3.29]
    assert ("conflict" in str(report)) == is_reported


@pytest.mark.parametrize("step", [1, -1])
def test_similar_amounts_with_different_subtypes_from_two_sources_are_one_dividend(lake, step):
    special = DIVIDEND | {"amount": 3.29, "source": "a", "subtype": "special", "action_id": "1"}
    for dividend in [special, DIVIDEND | {"amount": 3.2901, "source": "b"}][::step]:
        append_actions(lake, dividend)
    assert read_dividends(lake) == [("a", 3.29)]


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize(("undone", "remaining"), [("a", ("b", 3.2901)), ("b", ("a", 3.29))])
def test_undo_of_one_source_leaves_the_dividend_of_the_other(lake, order, undone, remaining):
    dividends = {
        "a": DIVIDEND | {"amount": 3.29, "source": "a", "action_id": "1", "announced": "2023-12-01"},
        "b": DIVIDEND | {"amount": 3.2901, "source": "b", "action_id": "2"},
    }
    versions = {source: append_actions(lake, dividends[source]).version for source in order}
    assert append_actions(lake, dividends["b"]).version is None
    undo_version = undo(lake, versions[undone]).version
    assert read_dividends(lake) == [remaining]
    undo(lake, undo_version)
    assert read_dividends(lake) == [("a", 3.29)]
    undo(lake, versions[remaining[0]])
    assert [source for source, _ in read_dividends(lake)] == [undone]


def test_dropped_duplicate_does_not_return_when_its_id_is_reused(lake):
    append_actions(lake, DIVIDEND | {"action_id": "E1"})
    append_actions(lake, DIVIDEND)
    append_actions(lake, DIVIDEND | {"amount": 1.0})
    assert sorted(amount for _, amount in read_dividends(lake)) == [1, 50]
