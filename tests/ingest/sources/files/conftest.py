import pytest

from ingest.sources.files import import_files
from replay.errors import InputError
from tests.support.helpers import read_events


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="rows.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.fixture
def import_events(tmp_path_factory):
    """Return a function that imports files into a new lake, and returns its events except flags."""

    def run_import(paths, **options):
        lake = tmp_path_factory.mktemp("lake")
        import_files(lake, paths, **options)
        return [event for event in read_events(lake) if event.kind != "flag"]

    return run_import


@pytest.fixture
def import_error(tmp_path_factory):
    """Return a function that expects an import to fail and store nothing, and returns the message."""

    def get_message(paths, **options):
        lake = tmp_path_factory.mktemp("lake")
        with pytest.raises(InputError) as error:
            import_files(lake, paths, **options)
        assert not list(lake.rglob("*.parquet"))
        return str(error.value)

    return get_message
