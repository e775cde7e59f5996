import hashlib

import polars as pl
import pytest

import ingest
import replay
from replay.times import to_text
from tests.support.helpers import read_events

MEMO = b"%PDF-1.4 PACCAR Inc. - 3 For 2 Stock Split \xff"
HASH = hashlib.sha256(MEMO).hexdigest()
PCAR = {"instrument": "US:PCAR", "memo": 51729}


def test_command_archives_and_returns_a_memo_with_its_adjustment(tmp_path, lake, cli):
    (tmp_path / "51729.pdf").write_bytes(MEMO)
    options = (
        "--instrument US:PCAR --memo 51729 --effective 2023-02-08 --announced 2023-01-05 --new-root PCAR1"
    )
    result = cli("ingest", "memo", tmp_path / "51729.pdf", *options.split(), "--lake", lake)
    assert result.status == 0, result.err
    [event] = read_events(lake)
    assert (event.memo, event.new_root, event.memo_hash) == ("51729", "PCAR1", HASH)
    assert to_text(event.available_at) == "2023-01-06T05:00:00Z"
    assert cli("replay", "memo", HASH, "--lake", lake).raw == MEMO


def test_stored_adjustment_is_linked_without_a_revision_and_the_file_is_written_once(lake):
    row = {
        "instrument": "US:PCAR",
        "memo": "51729",
        "ts": "2023-02-08",
        "announced": "2023-01-05",
        "multiplier": 150,
    }
    ingest.append(lake, "option_adjustment", pl.DataFrame([row]))
    ingest.archive_memo(lake, MEMO, **PCAR)
    written = (lake / "_memos" / HASH).stat().st_mtime_ns
    assert ingest.archive_memo(lake, MEMO, **PCAR).version is None
    assert [(event.revision, event.multiplier, event.memo_hash) for event in read_events(lake)] == [
        (0, 150, HASH)
    ]
    assert (lake / "_memos" / HASH).stat().st_mtime_ns == written


def test_another_document_is_a_correction_and_both_are_kept(lake):
    ingest.archive_memo(lake, MEMO, effective="2023-02-08", **PCAR)
    ingest.archive_memo(lake, b"updated", **PCAR)
    assert [replay.Lake(lake).memo(event.memo_hash) for event in read_events(lake)] == [MEMO, b"updated"]


def test_altered_memo_is_an_error_until_it_is_archived_again(lake):
    ingest.archive_memo(lake, MEMO, effective="2023-02-08", **PCAR)
    (lake / "_memos" / HASH).write_bytes(MEMO[:9])
    with pytest.raises(replay.LakeError, match="was altered"):
        replay.Lake(lake).memo(HASH)
    ingest.archive_memo(lake, MEMO, **PCAR)
    assert replay.Lake(lake).memo(HASH) == MEMO
    with pytest.raises(replay.InputError, match="not a memo's hash"):
        replay.Lake(lake).memo("51729")
    with pytest.raises(replay.LakeError, match="holds no memo"):
        replay.Lake(lake).memo("0" * 64)


@pytest.mark.parametrize(
    ("document", "options", "message"),
    [
        (MEMO, {}, "give its date with --effective"),
        (b"", {"effective": "2023-02-08"}, "is empty"),
        ("missing.pdf", {"effective": "2023-02-08"}, "cannot read missing.pdf"),
        (MEMO, {"effective": "soon"}, "'soon' is not an ISO 8601 time"),
        (MEMO, {"effective": "2023-02-08", "newroot": "A"}, "did you mean 'new_root'"),
    ],
)
def test_invalid_memo_stores_nothing(lake, document, options, message):
    with pytest.raises(replay.InputError, match=message):
        ingest.archive_memo(lake, document, **PCAR, **options)
    assert not (lake / "_memos").exists()
