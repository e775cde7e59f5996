import pytest

from replay.times import to_ns


def make_csv(times):
    return "date,open,high,low,close,volume\n" + "".join(f"{time},1,1,1,1,1\n" for time in times)


@pytest.mark.parametrize(
    ("dates", "first_day"),
    [
        (["2024-01-31", "2024-02-29", "2024-03-28", "2024-04-30"], "2024-01-01"),
        (["2024-03-08", "2024-03-15", "2024-03-22", "2024-03-28"], "2024-03-04"),
    ],
)
def test_weeks_and_months_dated_by_their_last_day_need_a_stamp(
    write_file, import_events, import_error, dates, first_day
):
    path = write_file(make_csv(dates))
    assert "--stamp close" in import_error(path, instrument="US:X")
    assert import_events(path, instrument="US:X", stamp="close")[0].ts == to_ns(f"{first_day}T05:00Z")
    assert import_events(path, instrument="US:X", stamp="open")[0].ts == to_ns(f"{dates[0]}T05:00Z")


@pytest.mark.parametrize(
    ("closes", "opens"),
    [
        (["14:30", "15:30", "16:00"], ["13:30", "14:30", "15:30"]),
        (["14:00", "15:00", "16:00"], ["13:00", "14:00", "15:00"]),
    ],
)
def test_a_sessions_last_bar_starts_where_the_one_before_closed(write_file, import_events, closes, opens):
    path = write_file(make_csv(f"2024-01-02T{time}-05:00" for time in closes))
    bars = import_events(path, instrument="US:X", stamp="close", timeframe="1h")
    assert [bar.ts for bar in bars] == [to_ns(f"2024-01-02T{time}-05:00") for time in opens]
