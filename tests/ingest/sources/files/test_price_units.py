import pytest

import ingest
from replay import InputError


def test_columns_option_does_not_store_fixed_point_prices(lake, tmp_path):
    (path := tmp_path / "trades.csv").write_text(
        "ts_event,rtype,publisher_id,price,size,ticker\n1704205800000000000,0,1,101250000000,5,A\n"
    )
    with pytest.raises(InputError, match="units of 1e-9: leave out --columns"):
        ingest.import_files(lake, path, venue="X", columns="ts=ts_event")
