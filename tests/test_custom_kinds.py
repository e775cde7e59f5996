"""User-defined kinds, through the public interfaces."""

import io
import json
import pickle
from datetime import UTC, date, datetime

import polars as pl
import pytest

import ingest
import replay
from ingest.undo import undo
from replay.times import HOUR, to_ns
from tests.support.helpers import ALL_TIME, ManualClock, compute_digest, make_bars, read_events

NEWS_FIELDS = {"story_id": str, "headline": str, "sentiment": float | None}
T0 = to_ns("2024-01-01")
WINDOW = ("--from", "2023-01-01", "--to", "now")
AWKWARD_FIELDS = {
    **dict.fromkeys(["line", "row", "group", "offset", "key_id", "position", "index", "newest", "len"], int),
    **dict.fromkeys(["file", "company", "timeframe", "action", "check", "class", "symbol", "price"], str),
    **dict.fromkeys(["interval", "pay_date", "select", "Größe", "spec", "universe", "close_time"], str),
    **dict.fromkeys(["value", "dated", "known", "agrees", "close", "_rank"], bool),
    **dict.fromkeys(["time", "side", "start", "stream"], datetime),
}


def make_news(*rows):
    """Each row is (instrument, hour of `ts`, story_id, sentiment, hour of `available_at`)."""
    return pl.DataFrame(
        {
            "instrument": instrument,
            "ts": T0 + ts * HOUR,
            "story_id": story_id,
            "headline": f"story {story_id}",
            "sentiment": sentiment,
            "available_at": T0 + available_at * HOUR,
        }
        for instrument, ts, story_id, sentiment, available_at in rows
    )


def get_values(events, *names):
    return [tuple(getattr(event, name) for name in names) for event in events]


@pytest.fixture(scope="module")
def news_lake(tmp_path_factory):
    lake = tmp_path_factory.mktemp("news") / "lake"
    ingest.define_kind(lake, "news", fields=NEWS_FIELDS, key=["story_id"])
    ingest.define_kind(lake, "alert", fields={"sentiment": str, "volume": int})
    ingest.append(
        lake, "bar", pl.concat(make_bars([1.0, 2.0], instrument=name) for name in ("SIM:A", "SIM:B"))
    )
    rows = [
        ("SIM:A", 0, "a", 0.5, 1),
        ("SIM:B", 0, "b", None, 1),
        (None, 1, "m", 0.1, 2),
        ("SIM:A", 0, "a", -1.0, 3),
    ]
    ingest.append(lake, "news", make_news(*rows))
    alerts = {"instrument": ["SIM:A"], "ts": [T0], "sentiment": ["bad"], "volume": [7]}
    ingest.append(lake, "alert", alerts, lag="1h")
    ingest.append(
        lake, "universe", {"instrument": ["SIM:B"], "ts": [T0], "universe": ["b"], "member": [True]}
    )
    return lake


@pytest.fixture
def empty_lake(lake):
    ingest.define_kind(lake, "news", fields=NEWS_FIELDS, key=["story_id"])
    return lake


def test_events_follow_built_in_kinds_by_name_and_survive_pickling(news_lake):
    events = read_events(news_lake, kinds=["bar", "news", "alert"])
    assert [event.kind for event in events] == [
        "bar",
        "bar",
        "alert",
        "news",
        "news",
        "bar",
        "bar",
        "news",
        "news",
    ]
    news = [event for event in events if event.kind == "news"]
    assert get_values(news, "instrument", "headline", "sentiment", "revision") == [
        ("SIM:A", "story a", 0.5, 0),
        ("SIM:B", "story b", None, 0),
        ("", "story m", 0.1, 0),
        ("SIM:A", "story a", -1.0, 1),
    ]
    assert pickle.loads(pickle.dumps(events)) == events


def test_reads_fold_revisions_and_use_the_field_names(news_lake):
    lake = replay.Lake(news_lake)
    assert lake.read("news", as_of="2024-01-01T02:00")["sentiment"].to_list() == [0.5, None, 0.1]
    assert lake.read("news", as_of="now").columns[-3:] == list(NEWS_FIELDS)
    assert lake.latest("news", as_of="now")["sentiment"].to_list() == [-1, None, 0.1]
    assert lake.history("news", "SIM:A", T0, as_of="now")["sentiment"].to_list() == [0.5, -1]
    query = (
        "SELECT story_id, alert.sentiment FROM news JOIN alert USING (instrument) WHERE news.sentiment < 0"
    )
    assert lake.sql(query, as_of="now").rows() == [("a", "bad")]
    assert lake.stats(as_of="now").filter(kind="news")["count"].to_list() == [3]
    with pytest.raises(replay.InputError, match=r"unknown kind 'newz'.*did you mean 'news'"):
        lake.stream(**ALL_TIME, kinds="newz")


@pytest.mark.parametrize("filters", [{"instruments": "SIM:B"}, {"instruments": "*:B"}, {"universe": "b"}])
def test_market_wide_rows_pass_every_filter(news_lake, filters):
    lake = replay.Lake(news_lake)
    assert [event.story_id for event in read_events(news_lake, kinds="news", **filters)] == ["b", "m"]
    assert lake.read("news", as_of="now", **filters)["story_id"].to_list() == ["b", "m"]
    assert lake.latest("news", as_of="now", **filters)["story_id"].to_list() == ["b", "m"]


def test_conditions_and_projections_serve_a_name_with_two_types(news_lake):
    stream = replay.Lake(news_lake).stream(**ALL_TIME, kinds=["bar", "news", "alert"])
    assert [event.kind for event in stream.where("sentiment = 'bad'")] == ["alert"]
    assert [
        event.story_id for event in stream.where("sentiment > 0", kinds="news") if event.kind == "news"
    ] == ["a", "m"]
    assert [event.kind for event in stream.where("volume = 7")] == ["alert"]
    frame = (
        stream.select("kind", "sentiment", "sentiment__float", "volume__int").where("kind != 'bar'").collect()
    )
    assert frame.rows()[:2] == [("alert", "bad", None, 7), ("news", None, 0.5, None)]
    news = replay.Lake(news_lake).stream(**ALL_TIME, kinds="news")
    assert news.where("sentiment > 0").select("headline").collect().rows() == [("story a",), ("story m",)]


def test_batch_has_a_table_for_a_kind_without_events(news_lake):
    [batch] = replay.Lake(news_lake).stream("2024-01-01T02:30", "now").batches()
    assert batch.frame("news")["sentiment"].to_list() == batch.table("news")["sentiment"].to_pylist() == [-1]
    assert (
        batch.frame("alert").columns[-2:] == batch.table("alert").column_names[-2:] == ["sentiment", "volume"]
    )


class StoryCounter:
    def __init__(self):
        self.frames = []

    def process(self, batch):
        self.frames.append(batch.frame("news"))

    def finish(self):
        news = pl.concat(self.frames)
        return news.group_by("instrument").agg(pl.len(), market=pl.lit(len(news.filter(instrument=""))))


@pytest.mark.parametrize("workers", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_every_shard_receives_market_wide_events_and_one_reports_them(news_lake, workers):
    result = replay.Lake(news_lake).stream(**ALL_TIME).transform(StoryCounter, shards=2, workers=workers)
    assert result.rows() == [("", 1, 1), ("SIM:A", 2, 1), ("SIM:B", 1, 1)]


def test_window_follows_a_correction_and_omits_market_wide_facts(news_lake):
    stream = replay.Lake(news_lake).stream(**ALL_TIME, kinds="news")
    windows = [stream.get_window("SIM:A", "sentiment", 2).tolist() for _ in stream]
    assert windows == [[0.5], [0.5], [0.5], [-1.0]]


def test_table_that_polars_cannot_convert_is_refused(empty_lake):
    with pytest.raises(replay.InputError, match="frame must be a Polars, pandas or Arrow frame"):
        ingest.append(empty_lake, "news", 42)


def test_report_counts_the_rows_of_an_unrecognized_instrument_column(empty_lake):
    rows = make_news(("SIM:A", 0, "a", 0.5, 1)).rename({"instrument": "permno"})
    assert "1 market-wide rows" in str(ingest.append(empty_lake, "news", rows))
    assert replay.Lake(empty_lake).history("news", None, T0, as_of="now")["story_id"].to_list() == ["a"]


def test_cursor_of_closes_restores_buffered_events(news_lake):
    lake = replay.Lake(news_lake)
    stream = lake.stream(T0, T0 + 4 * HOUR)
    list(stream.closes("1d"))
    cursor = replay.Cursor.loads(stream.cursor.dumps())
    assert cursor == stream.cursor
    assert [event.sentiment for event in cursor.barrier_state.buffered_events if event.kind == "news"][
        -1
    ] == -1


@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet", "table"])
def test_every_output_format_has_the_fields(news_lake, cli, format):
    for command in ([*WINDOW, "--kind", "news"], ["read", "news", "--as-of", "now"]):
        result = cli("replay", *command, "--lake", news_lake, "--format", format)
        text = pl.read_parquet(io.BytesIO(result.raw)).write_csv() if format == "parquet" else result.out
        assert result.status == 0
        assert "sentiment" in text
        assert "story m" in text
        assert "__" not in text


def test_any_field_name_is_stored_revised_recorded_and_queried(lake, cli):
    values = {int: (1, 2), str: (" x\n", "=y"), bool: (True, False), datetime: (T0, T0 + 1)}
    first, second = ({name: values[hint][index] for name, hint in AWKWARD_FIELDS.items()} for index in (0, 1))
    ingest.define_kind(lake, "order", AWKWARD_FIELDS, key=["line", "timeframe"])
    ingest.define_kind(lake, "other", {"Line": int, "größe": str})
    identity = {"instrument": "SIM:A", "ts": T0}
    corrected = second | {"line": 1, "timeframe": " x\n"}
    ingest.append(lake, "order", [identity | first, identity | second], lag="0s")
    ingest.append(lake, "order", [identity | corrected])
    with ingest.Recorder(lake) as recorder:
        recorder.record("order", [identity | first])
    events = read_events(lake)
    rows = [{name: getattr(event, name) for name in AWKWARD_FIELDS} for event in events]
    assert rows == [first, second, corrected, first]
    assert [event.revision for event in events] == [0, 0, 1, 2]
    reader = replay.Lake(lake)
    assert reader.latest("order", as_of="now").select("company", "line").rows() == [("=y", 2)]
    assert reader.sql('SELECT "select" FROM "order" WHERE "group" = 2', as_of="now").item() == "=y"
    stream = reader.stream(**ALL_TIME, kinds="order")
    assert list(stream.where("timeframe = '=y' AND side > '2024-01-01'")) == [events[1]]
    assert stream.collect()["time"][0] == datetime(2024, 1, 1, tzinfo=UTC)
    assert cli("replay", *WINDOW, "--lake", lake, "--format", "table").status == 0
    assert cli("replay", "verify", "--lake", lake).status == 0


def test_availability_has_no_default(empty_lake):
    rows = make_news(("SIM:A", 0, "a", 0.5, 1), ("SIM:A", 0, "b", 0.5, 1))
    undated = rows.drop("available_at")
    partly_dated = rows.with_columns(available_at=pl.Series([T0, None]))
    ingest.append(empty_lake, "bar", make_bars([1.0]), lag="1m")
    for frame in (undated, partly_dated):
        with pytest.raises(replay.InputError, match="the news has no available_at or announced"):
            ingest.append(empty_lake, "news", frame)
    assert read_events(empty_lake, kinds="news") == []
    for hour, options in enumerate([{"known_at": "2024-01-05"}, {"lag": "15m"}]):
        ingest.append(empty_lake, "news", undated[0].with_columns(ts=T0 + hour * HOUR), **options)
    ingest.append(empty_lake, "news", undated[1].with_columns(announced=pl.lit("2024-01-06")), source="wire")
    expected = ["2024-01-01T01:15", "2024-01-05", "2024-01-07"]
    assert [event.available_at for event in read_events(empty_lake, kinds="news")] == [*map(to_ns, expected)]


@pytest.mark.parametrize(
    ("name", "fields", "key", "message"),
    [
        ("bar", {"x": int}, [], "'bar' is built in"),
        ("timer", {"x": int}, [], "'timer' is built in"),
        ("../x", {"x": int}, [], "'../x' is invalid"),
        ("a", {"Source": str}, [], "'Source' is built into"),
        ("a", {"x y": str}, [], "'x y' is invalid"),
        ("a", {"x": int, "X": int}, [], "'x' and 'X' differ only in case"),
        ("a", {"x": list[int]}, [], "'x' has the type list"),
        ("a", {"x": int | str}, [], "'x' has the type int | str"),
        ("a", {"x": int}, ["y"], "the key 'y' is no field"),
        ("a", {f"x{index}": int for index in range(201)}, [], "limit of 200"),
        ("news", NEWS_FIELDS | {"headline": int}, ["story_id"], "headline:str cannot become headline:int"),
        ("news", NEWS_FIELDS | {"url": str}, ["story_id"], "url must be optional"),
        ("news", {"story_id": str}, ["story_id"], "headline:str is missing"),
        ("news", NEWS_FIELDS, [], "its key"),
    ],
)
def test_invalid_definition_stores_nothing(news_lake, name, fields, key, message):
    version = replay.Lake(news_lake).version
    with pytest.raises(replay.InputError, match=message):
        ingest.define_kind(news_lake, name, fields, key)
    assert replay.Lake(news_lake).version == version


def test_invalid_rows_are_refused_by_field_name(empty_lake):
    rows = make_news(("SIM:A", 0, "a", 0.5, 1))
    for frame, message in [
        (rows.drop("headline"), "no column headline, which"),
        (rows.with_columns(sentiment=pl.lit("high")), "column sentiment: 'high' is not a number"),
        (rows.with_columns(headline=pl.lit("x" * 65_537)), "column headline: .* longer than 65,536 bytes"),
        (pl.concat([rows, rows.with_columns(sentiment=1.0)]), "column sentiment: two values"),
    ]:
        with pytest.raises(replay.InputError, match=message):
            ingest.append(empty_lake, "news", frame)
    ingest.append(empty_lake, "news", rows.with_columns(headline=pl.lit("x" * 65_536)))
    assert [len(event.headline) for event in read_events(empty_lake)] == [65_536]


def test_added_field_is_null_in_old_events_and_keeps_their_digest(empty_lake, cli):
    ingest.append(empty_lake, "news", make_news(("SIM:A", 0, "a", 0.5, 1)))
    digest = compute_digest(empty_lake)
    fields = ["story_id:str", "headline:str", "sentiment:float?", "url:str?"]
    arguments = ["define-kind", "news", *(f"--field={field}" for field in fields), "--key", "story_id"]
    assert cli("ingest", *arguments, "--lake", empty_lake).status == 0
    assert "nothing to store" in cli("ingest", *arguments, "--lake", empty_lake).err
    assert compute_digest(empty_lake) == digest
    ingest.append(empty_lake, "news", make_news(("SIM:A", 1, "b", 0.5, 1)).with_columns(url=pl.lit("u")))
    ingest.compact(empty_lake)
    assert [event.url for event in read_events(empty_lake)] == [None, "u"]


def test_two_lakes_define_one_name_differently(news_lake, lake, cli):
    ingest.define_kind(lake, "news", {"headline": int})
    ingest.append(lake, "news", {"ts": [T0], "headline": [5]}, lag="1h")
    results = [
        replay.Lake(path).sql("SELECT max(headline) FROM news", as_of="now") for path in (lake, news_lake)
    ]
    assert [result.item() for result in results] == [5, "story m"]
    result = cli("replay", "diff", lake, news_lake, "--kind", "news", "--format", "jsonl")
    assert [json.loads(line)["headline"] for line in result.out.splitlines()] == ["5", "story a"]


def test_retraction_replace_undo_and_prune(empty_lake):
    def read_stories():
        return replay.Lake(empty_lake).read("news", as_of="now")["story_id"].to_list()

    ingest.append(
        empty_lake, "news", make_news((None, 0, "a", 0.5, 1), (None, 1, "b", 0.5, 1), (None, 2, "c", 0.5, 2))
    )
    retraction = {"ts": [T0], "story_id": ["a"], "retracted": [True], "available_at": [T0 + 5 * HOUR]}
    ingest.append(empty_lake, "news", retraction)
    assert read_stories() == ["b", "c"]
    digest = compute_digest(empty_lake)
    report = ingest.append(empty_lake, "news", make_news((None, 1, "d", 0.5, 1)), replace=True)
    assert read_stories() == ["d", "c"]
    undo(empty_lake, report.version)
    assert compute_digest(empty_lake) == digest
    with pytest.raises(replay.InputError, match="version 0 is no import"):
        undo(empty_lake, 0)
    ingest.prune(empty_lake, "news", before=T0 + 2 * HOUR, apply=True)
    assert [event.story_id for event in read_events(empty_lake)] == ["c"]


def test_kind_is_defined_and_extended_while_it_is_recorded_and_followed(lake):
    row = {"ts": T0, "story_id": "a", "headline": "first"}
    with ingest.Recorder(lake, clock=ManualClock(to_ns("2100-01-01"))) as recorder:
        stream = replay.Lake(lake).stream(T0, replay.LIVE)
        follower = iter(stream)
        assert next(follower).kind == "caught_up"
        with pytest.raises(replay.InputError, match="unknown kind 'news'"):
            recorder.record("news", [row])
        clock = {"clock": lambda: T0}
        ingest.define_kind(lake, "news", NEWS_FIELDS, "story_id", **clock)
        recorder.record("news", [row])
        assert next(follower).headline == "first"
        ingest.define_kind(lake, "news", NEWS_FIELDS | {"url": str | None}, "story_id", **clock)
        recorder.record("news", [row | {"url": "u", "headline": "second"}, row | {"story_id": None}])
        assert get_values([next(follower)], "url", "revision") == [("u", 1)]
        assert stream.read("news").select("headline", "url").rows() == [("second", "u")]
    assert recorder.report.counts["set aside"] == 1
    assert get_values(read_events(lake), "url", "revision") == [(None, 0), ("u", 1)]
    assert stream.cursor.digest == compute_digest(lake)


def test_file_columns_are_mapped_by_field_name_before_synonyms(lake, tmp_path, cli):
    fields = {"line": int, "time": datetime, "close": float, "symbol": str | None, "Story_Id": str}
    ingest.define_kind(lake, "note", fields)
    path = tmp_path / "notes.csv"
    path.write_text(
        "Ticker;Date;line;time;close;symbol;story id;Seen\nA;2024-01-02;7;31.01.2024;1,5;x;007;2024-01-03\n"
    )
    command = ["ingest", "files", path, "--kind", "note", "--venue", "SIM", "--lake", lake]
    assert "line 2: the note has no available_at" in cli(*command).err
    assert "line=7" in cli(*command, "--lag", "1h", "--dry-run").out
    assert cli(*command, "--columns", "announced=Seen").status == 0
    assert get_values(read_events(lake), "instrument", "available_at", *fields) == [
        ("SIM:A", to_ns("2024-01-04"), 7, to_ns("2024-01-31"), 1.5, "x", "007")
    ]


@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet"])
def test_export_of_several_kinds_is_imported_again(news_lake, empty_lake, tmp_path, cli, format):
    ingest.define_kind(empty_lake, "alert", fields={"sentiment": str, "volume": int})
    path = tmp_path / f"events.{format}"
    path.write_bytes(cli("replay", *WINDOW, "--lake", news_lake, "--format", format).raw)
    assert "ignored" not in str(ingest.import_files(empty_lake, path))
    assert read_events(empty_lake) == read_events(news_lake)


@pytest.mark.parametrize(
    ("instrument", "columns", "expected"),
    [
        ("SIM:A", {"ts": "2024-01-02"}, "2024-01-03T01:00Z"),
        ("US:A", {"ts": date(2024, 1, 2)}, "2024-01-03T06:00Z"),
        ("SIM:A", {"ts": datetime.fromisoformat("2024-01-02")}, "2024-01-03T01:00Z"),
        ("SIM:A", {"ts": "2024-01-02T00:00Z"}, "2024-01-02T01:00Z"),
        ("SIM:A", {"ts": "2024-01-02", "received": "2024-01-02T09:00Z"}, "2024-01-02T10:00Z"),
    ],
)
def test_lag_of_a_date_counts_from_the_end_of_its_day(tmp_path, instrument, columns, expected):
    lake, frame = tmp_path / "lake", pl.DataFrame([columns | {"instrument": instrument, "score": 1.0}])
    ingest.define_kind(lake, "signal", fields={"score": float})
    ingest.append(lake, "signal", frame, lag="1h", tz="UTC")
    frame.with_columns(instrument=pl.lit(f"{instrument}2")).write_parquet(tmp_path / "signals.parquet")
    ingest.import_files(lake, tmp_path / "signals.parquet", kind="signal", tz="UTC")
    assert [event.available_at for event in read_events(lake)] == [to_ns(expected)] * 2
