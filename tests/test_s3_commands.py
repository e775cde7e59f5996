"""Imports, derived events and reads return the same on S3 as in a local directory."""

import hashlib

from tests.support.s3_server import serve_s3

FILES = {
    "bars.csv": "symbol,ts,open,high,low,close,volume\n"
    + "".join(
        f"{symbol},2024-{month:02}-{day:02},10,11,9,10,{volume}\n"
        for symbol, volume in (("A", 5), ("B", 9))
        for month in (1, 2)
        for day in range(1, 30)
    ),
    "options.csv": "instrument,ts,open,high,low,close\nOPRA:AAPL240119C00150000,2024-01-03,1,1,1,1\n",
    "memo.txt": "3 for 2",
}
WRITES = [
    "files bars.csv --venue SIM --timeframe 1d",
    "files options.csv --timeframe 1d",
    "aggregate --timeframe 1w",
    "universe liquid --top 1 --venue SIM",
    "memo memo.txt --instrument SIM:A --memo 5 --effective 2024-01-03",
]
READS = {
    "read bar --as-of now --instrument SIM:A --timeframe 1w --last 2": 0,
    "read universe --as-of 2024-02-15": 0,
    "gaps --as-of now": 0,
    "chain US:AAPL --as-of 2024-01-05": 0,
    f"memo {hashlib.sha256(b'3 for 2').hexdigest()}": 0,
    "diff 0 1": 1,
    "--from 2024-01-01 --to 2024-04-01 --format digest": 0,
}
PIPELINE = "pipeline --data-type stocks_daily --from 2024-01-01 --to 2024-01-03 --skip-ingest --out"


def test_commands_return_the_same_on_s3_and_locally(cli, lake, tmp_path, monkeypatch):
    def run_commands(lake, out):
        for command in [*WRITES, f"{PIPELINE} {out}"]:
            result = cli("ingest", *command.split(), "--lake", lake)
            assert result.status == 0, result.err
        results = [cli("replay", *command.split(), "--lake", lake) for command in READS]
        assert [result.status for result in results] == list(READS.values())
        closes = [path.read_bytes() for path in sorted((tmp_path / out).rglob("close.day.bin"))]
        return [*(result.raw for result in results), closes]

    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    local = run_commands(lake, "local")
    assert all(local)
    with serve_s3(monkeypatch) as s3:
        assert run_commands(s3.create_lake_uri(), "remote") == local
