import os
import tempfile

from ingest.backfill.scratch import create_scratch_directory


def test_only_abandoned_scratch_directories_are_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with create_scratch_directory() as running:
        killed, starting = (running.with_name(f"{running.name}-{state}") for state in ("killed", "starting"))
        for directory in (killed, starting, running):
            (directory / "piece").mkdir(parents=True)
        for directory in (killed, running):
            os.utime(directory, (0, 0))
        with create_scratch_directory():
            assert [(directory / "piece").exists() for directory in (killed, starting, running)] == [
                False,
                True,
                True,
            ]
    assert list(tmp_path.iterdir()) == [starting]
