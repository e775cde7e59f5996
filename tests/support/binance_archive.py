"""A loopback server for Binance's public archive."""

import hashlib
import io
import zipfile

from replay.times import HOUR, to_ns
from tests.support.web_server import MockResponse, WebServer


def make_kline_rows(start, hours, price_offset=0.0):
    """Return hourly rows whose prices depend only on their time, so that any two files agree."""
    rows = []
    for hour in range(to_ns(start) // HOUR, to_ns(start) // HOUR + hours):
        price, ms = 100 + hour * 7919 % 1009 / 100 + price_offset, hour * 3_600_000
        rows.append(f"{ms},{price},{price + 1},{price - 1},{price},5,{ms + 3_599_999},500,7,2,200,0")
    return rows


class BinanceArchive(WebServer):
    def __init__(self):
        super().__init__()
        self.files = {}

    def publish_file(self, period, rows, symbol="BTCUSDT", data="1h", market="spot", klines="klines"):
        """Publish a zip and return its path. `period` is a month or day; `data` is an interval or type."""
        name = f"{symbol}-{data}-{period}"
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(f"{name}.csv", "\n".join(rows) + "\n")
        directory = f"{klines}/{symbol}/{data}" if data[0].isdigit() else f"{data}/{symbol}"
        path = f"/data/{market}/{'monthly' if len(period) == 7 else 'daily'}/{directory}/{name}.zip"
        self.files[path] = buffer.getvalue()
        self.files[f"{path}.CHECKSUM"] = (
            f"{hashlib.sha256(buffer.getvalue()).hexdigest()}  {name}.zip".encode()
        )
        return path

    def publish_days(self, *days, symbol="BTCUSDT"):
        return [self.publish_file(day, make_kline_rows(day, 24), symbol) for day in days]

    def handle_request(self, request):
        return (
            MockResponse(self.files[request.path]) if request.path in self.files else MockResponse(status=404)
        )

    def pop_downloads(self):
        """Return the names of the zips requested since the last call."""
        names = [
            request.path.rpartition("/")[2] for request in self.requests if request.path.endswith(".zip")
        ]
        self.requests.clear()
        return sorted(names)
