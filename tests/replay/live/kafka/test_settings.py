import socket

import pytest

from replay import InputError
from replay.live.kafka.settings import TopicAddress, load_security_options
from tests.support.kafka import add_hours, reserve_port


def test_an_address_may_name_several_brokers():
    assert str(TopicAddress.from_url("kafka://a.test,[::1]:9/x.y-z")) == "kafka://a.test:9092,[::1]:9/x.y-z"


@pytest.mark.parametrize(
    "url",
    [
        "a:9092/x",
        "kafka://a",
        "kafka://a/",
        "kafka://a/x/y",
        "kafka://a:99999/x",
        "kafka://a,/x",
        "kafka://a/..",
    ],
)
def test_a_malformed_address_is_refused(url):
    with pytest.raises(InputError, match="is not an address such as"):
        TopicAddress.from_url(url)


def test_the_environment_overrides_the_file_and_a_password_implies_tls(tmp_path, monkeypatch):
    (tmp_path / "kafka").write_text("# kcat's\nclient.id=x\nsasl.username = ann\nsasl.password=a=b\n")
    monkeypatch.setenv("REPLAY_KAFKA_CONFIG", str(tmp_path / "kafka"))
    monkeypatch.setenv("REPLAY_KAFKA_SASL_USERNAME", "bob")
    options = load_security_options()
    names = "security_protocol", "sasl_plain_username", "sasl_plain_password"
    assert [options[name] for name in names] == ["SASL_SSL", "bob", "a=b"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("hunter2", "line 1 of .* is not name=value"),
        ("sasl.pasword=hunter2", "did you mean 'sasl.password'"),
        ("sasl.password=hunter2", "needs the Kafka settings sasl.username"),
        ("security.protocol=hunter2", "must be one of"),
        ("ssl.ca.location=hunter2", "cannot load the files"),
    ],
)
def test_a_bad_setting_is_named_without_its_value(tmp_path, monkeypatch, line, message):
    (tmp_path / "kafka").write_text(line)
    monkeypatch.setenv("REPLAY_KAFKA_CONFIG", str(tmp_path / "kafka"))
    with pytest.raises(InputError, match=message) as error:
        load_security_options()
    assert "hunter2" not in str(error.value).replace(str(tmp_path), "")


def test_a_password_in_an_address_is_refused_and_not_repeated(cli):
    result = cli("replay", "tap", "kafka://ann:hunter2@127.0.0.1/x")
    assert (result.status, "holds no credentials" in result.err, "hunter2" in result.err) == (1, True, False)


def test_an_unreachable_broker_is_one_clear_line(lake, cli):
    add_hours(lake, 1, 3)
    window = "--from", "2024-01-01", "--follow", "--lake", lake
    with reserve_port() as port:
        url = f"kafka://127.0.0.1:{port}/market"
        for arguments in (["publish", url, *window], ["--kafka", url, *window], ["tap", url]):
            result = cli("replay", *arguments)
            assert (result.status, result.err.count("\n")) == (1, 1)
            assert result.err.startswith(f"replay: cannot reach Kafka at 127.0.0.1:{port}")


def test_unresponsive_broker_times_out(cli, monkeypatch):
    monkeypatch.setattr("replay.live.kafka.connection.CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        result = cli("replay", "tap", f"kafka://127.0.0.1:{mute.getsockname()[1]}/market")
    assert (result.status, "no answer in 0.2 seconds" in result.err) == (1, True)
