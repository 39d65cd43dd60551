"""A private Redis server that lives as long as one run."""

from __future__ import annotations

import ipaddress
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from distkeras.errors import LostError, RunError
from distkeras.transport.network import Network

_START_SECONDS = 10.0
_STARTS = 3  # another process can take a port between our finding it free and the server's binding it
_CANNOT_LISTEN = re.compile(r"listening socket|Failed listening")
_HAS_NO_TLS = re.compile(r"'tls-port \d+'\s+Bad directive|Failed finding TLS support")  # up to Redis 7.0, and since


def find_program() -> str:
    if sys.platform == "win32":
        raise RunError("A private Redis server cannot be started on Windows. Pass `redis_url`, or use `AllReduce`.")
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if program is None:
        raise RunError(
            "Asynchronous trainers need Redis, and neither redis-server nor valkey-server is on the driver's "
            "PATH. Pass `redis_url`, or install one:\n"
            "  sudo apt-get install redis-server           (Debian, Ubuntu)\n"
            "  sudo dnf install valkey                     (Fedora, RHEL)\n"
            "  brew install redis                          (macOS)\n"
            "  conda install -c conda-forge redis-server"
        )
    return program


class PrivateRedis:
    """Listens on a free port behind a random password, writes no file, and dies with this process."""

    def __init__(self, network: Network) -> None:
        self._program, self._password = find_program(), secrets.token_hex(24)
        self._host = socket.gethostbyname(network.bind_host)
        self._key, self.certificate = _self_signed(network.driver_host) if network.encrypted else ("", "")
        self._start_on(_free_ports(self._host, network.ports))
        self.url = (
            f"{'rediss' if network.encrypted else 'redis'}://:{self._password}@{network.driver_host}:{self._port}"
        )

    @property
    def endpoint(self) -> tuple[str, int]:
        return self._host, self._port

    def restart(self) -> None:
        """Start an empty server at the same URL."""
        self.close()
        self._start_on([self._port] * _STARTS)

    def check(self) -> None:
        if self._process.poll() is not None:
            raise LostError(
                f"The run's private Redis server ended with status {self._process.returncode}. If the driver's "
                "machine is short of memory, pass `redis_url` to use a server elsewhere."
            )

    def close(self) -> None:
        self._stack.close()

    def _start_on(self, ports: Iterable[int]) -> None:
        log = ""
        for port in islice(ports, _STARTS):
            # The folder has no dump.rdb to load, and holds the key only until the server has read it.
            with ExitStack() as stack, tempfile.TemporaryDirectory(prefix="distkeras-") as folder:
                if not (log := self._start(stack, Path(folder), port)):
                    self._stack, self._port = stack.pop_all(), port
                    return
            if not _CANNOT_LISTEN.search(log):
                break
        raise RunError(f"{self._program} did not start on {self._host}: {self._cause_and_remedy(log)}")

    def _cause_and_remedy(self, log: str) -> str:
        """`log` is empty if there was no port to try."""
        if _HAS_NO_TLS.search(log):
            return (
                "it was built without TLS, and the run is to be encrypted. Install one that has TLS, as Debian's and "
                "conda-forge's do, or pass `redis_url`. `ClusterOptions(encrypt=False)` sends the weights in clear."
            )
        end = log.replace(self._password, "***").strip()[-500:]
        if not log or _CANNOT_LISTEN.search(log):
            remedy = "Check `ClusterOptions(driver_host=..., ports=...)`, or pass `redis_url`."
            return f"{end or 'no port is free on that address.'}\n{remedy}"
        return f"{end}\nIt must be Redis 6.2 or later, or Valkey. Mend or replace it, or pass `redis_url`."

    def _configure(self, folder: Path, port: int) -> bytes:
        lines = [f"bind {self._host}", f"requirepass {self._password}", 'save ""', "appendonly no"]
        lines.append("ignore-warnings ARM64-COW-BUG")  # that bug of some kernels harms only a server that saves
        lines.append("disable-thp no")  # as do huge pages, with which it finds the rows of a large table sooner
        if self._key:
            (folder / "pem").write_text(f"{self._key}{self.certificate}")
            lines += [f"tls-port {port}", "tls-cert-file pem", "tls-key-file pem", "tls-auth-clients no"]
        return "\n".join([*lines, f"port {0 if self._key else port}", ""]).encode()

    def _start(self, stack: ExitStack, folder: Path, port: int) -> str:
        """Start the server. Returns its log if that fails, and otherwise an empty string."""
        log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        environment = {**os.environ, "LC_ALL": "C"}  # since Redis 7.2 it exits under a locale that is not installed
        environment |= dict.fromkeys(["MALLOC_CONF", "JE_MALLOC_CONF"], "thp:always")  # Debian's jemalloc, and its own
        self._process = _spawn(stack, [self._program, "-"], stdout=log, stderr=log, cwd=folder, env=environment)
        # The watcher's input closes when this process ends, however it ends.
        _spawn(stack, ["/bin/sh", "-c", 'read _; kill -9 "$0"', str(self._process.pid)])
        assert self._process.stdin is not None
        with suppress(BrokenPipeError), closing(self._process.stdin) as config:
            config.write(self._configure(folder, port))
        deadline = time.monotonic() + _START_SECONDS
        while True:
            status = self._process.poll()
            text = os.pread(log.fileno(), 2**16, 0).decode(errors="replace")
            if "ready to accept connections" in text.lower():
                return ""
            if status is not None:
                return f"{text}It ended with status {status}."
            if time.monotonic() > deadline:
                return f"{text}It was not ready after {_START_SECONDS:g} s."
            time.sleep(0.005)


def _self_signed(host: str) -> tuple[str, str]:
    """A new key, and a certificate for `host`. It is valid at any time, as the machines' clocks may differ."""
    name: x509.GeneralName
    try:
        name = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        name = x509.DNSName(host.encode("idna").decode())
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "distkeras")])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime(1970, 1, 1, tzinfo=UTC))
        .not_valid_after(datetime(9999, 12, 31, tzinfo=UTC))
        .add_extension(x509.SubjectAlternativeName([name]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private.decode(), certificate.public_bytes(pem).decode()


def _spawn(stack: ExitStack, command: list[str], **options: Any) -> subprocess.Popen[bytes]:
    # A session of its own: Ctrl-C in a terminal or a notebook must reach the driver alone.
    process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **options))
    stack.callback(process.kill)
    return process


def _free_ports(host: str, ports: range | None) -> Iterator[int]:
    for port in ports or [0] * _STARTS:
        try:
            with socket.create_server((host, port)) as probe:
                port = probe.getsockname()[1]
        except OSError:
            continue
        yield port
