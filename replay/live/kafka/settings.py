"""A topic's address, and its TLS and SASL settings. No error message quotes a setting's value."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from aiokafka.helpers import create_ssl_context

from replay.errors import InputError, format_hint

FILE_VARIABLE = "REPLAY_KAFKA_CONFIG"
_CHOICES = {
    "security.protocol": ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"),
    "sasl.mechanism": ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"),
}
_FILES = ("ssl.ca.location", "ssl.certificate.location", "ssl.key.location")
_NAMES = (*_CHOICES, *_FILES, "ssl.key.password", "sasl.username", "sasl.password")
"""librdkafka's names, so that kcat can read the same file."""

_BROKER = r"(\[[0-9A-Fa-f:.]+\]|[\w-]{1,63}(?:\.[\w-]{1,63})*)(?::([0-9]{1,5}))?"


@dataclass(frozen=True)
class TopicAddress:
    brokers: tuple[tuple[str, int], ...]
    topic: str

    @classmethod
    def from_url(cls, url: str) -> Self:
        if "@" in url or "?" in url:
            raise InputError(
                "a Kafka address holds no credentials or options: "
                f"set REPLAY_KAFKA_SASL_USERNAME and REPLAY_KAFKA_SASL_PASSWORD, or {FILE_VARIABLE}"
            )
        parts = re.fullmatch(r"kafka://([^/]+)/((?!\.\.?$)[A-Za-z0-9._-]{1,249})", url)
        matches = [re.fullmatch(_BROKER, broker) for broker in parts[1].split(",")] if parts else []
        brokers = tuple((match[1].strip("[]"), int(match[2] or 9092)) for match in matches if match)
        if not parts or len(brokers) < len(matches) or not all(0 < port < 2**16 for _, port in brokers):
            raise InputError(f"{url!r} is not an address such as kafka://localhost:9092/market")
        return cls(brokers, parts[2])

    @property
    def servers(self) -> str:
        hosts = (f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in self.brokers)
        return ",".join(hosts)

    def __str__(self) -> str:
        return f"kafka://{self.servers}/{self.topic}"


def load_security_options() -> dict[str, Any]:
    """Return aiokafka's keywords for TLS and SASL. Environment variables override the file."""
    settings = _read_config_file(Path(path)) if (path := os.environ.get(FILE_VARIABLE)) else {}
    for name in _NAMES:
        if value := os.environ.get(f"REPLAY_KAFKA_{name.upper().replace('.', '_')}"):
            settings[name] = value
    for name, choices in _CHOICES.items():
        if settings.get(name, choices[0]).upper() not in choices:
            raise InputError(f"the Kafka setting {name} must be one of {', '.join(choices)}")

    # A password is sent unencrypted only if `security.protocol` explicitly says so.
    prefixes = {name.partition(".")[0] for name in settings}
    implied = "SASL_SSL" if "sasl" in prefixes else "SSL" if "ssl" in prefixes else "PLAINTEXT"
    protocol = settings.get("security.protocol", implied).upper()
    options: dict[str, Any] = {"security_protocol": protocol}
    if protocol.startswith("SASL"):
        if not settings.keys() >= {"sasl.username", "sasl.password"}:
            raise InputError(f"{protocol} needs the Kafka settings sasl.username and sasl.password")
        options["sasl_mechanism"] = settings.get("sasl.mechanism", "PLAIN").upper()
        options["sasl_plain_username"] = settings["sasl.username"]
        options["sasl_plain_password"] = settings["sasl.password"]
    if protocol.endswith("SSL"):
        authority, certificate, key = map(settings.get, _FILES)
        # Without a password, OpenSSL would prompt for one on the terminal.
        password = settings.get("ssl.key.password", "")
        try:
            options["ssl_context"] = create_ssl_context(
                cafile=authority, certfile=certificate, keyfile=key, password=password
            )
        except OSError as error:
            names = ", ".join(name for name in _FILES if name in settings)
            raise InputError(f"cannot load the files of the Kafka settings {names}: {error}") from None
    return options


def _read_config_file(path: Path) -> dict[str, str]:
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"cannot read the file that {FILE_VARIABLE} names: {error.strerror}") from None
    settings = {}
    for line_number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        name, equals, value = map(str.strip, line.partition("="))
        name = {"sasl.mechanisms": "sasl.mechanism"}.get(name, name)
        if not equals:
            raise InputError(f"line {line_number} of {path} is not name=value")
        if name in _NAMES:
            settings[name] = value
        elif name.startswith(("security.", "sasl.", "ssl.")):
            hint = format_hint(name, _NAMES)
            raise InputError(f"line {line_number} of {path} has an unsupported setting{hint}")
    return settings
