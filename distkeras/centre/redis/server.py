"""A private Redis server that lives as long as one run."""

from __future__ import annotations

import ipaddress
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from distkeras.errors import LostError, RunError
from distkeras.transport.network import Network

_START_SECONDS = 10.0
_STARTS = 3  # another process can take a port between our finding it free and the server's binding it


def find_program() -> str:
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
        log = "no port is free"
        for port in islice(ports, _STARTS):
            # The folder has no dump.rdb to load, and holds the key only until the server has read it.
            with ExitStack() as stack, tempfile.TemporaryDirectory(prefix="distkeras-") as folder:
                if not (log := self._start(stack, Path(folder), port)):
                    self._stack, self._port = stack.pop_all(), port
                    return
        remedy = " Encryption needs a server built with TLS." if self._key else ""
        raise RunError(
            f"{self._program} did not start on {self._host}: {log.replace(self._password, '***')}\n"
            f"Check `ClusterOptions(driver_host=..., ports=...)`, or pass `redis_url`.{remedy}"
        )

    def _configure(self, folder: Path, port: int) -> bytes:
        lines = [f"bind {self._host}", f"requirepass {self._password}", 'save ""', "appendonly no"]
        if self._key:
            (folder / "pem").write_text(f"{self._key}{self.certificate}")
            lines += [f"tls-port {port}", "tls-cert-file pem", "tls-key-file pem", "tls-auth-clients no"]
        return "\n".join([*lines, f"port {0 if self._key else port}", ""]).encode()

    def _start(self, stack: ExitStack, folder: Path, port: int) -> str:
        """Start the server. Returns its log if that fails, and otherwise an empty string."""
        log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._process = _spawn(stack, [self._program, "-"], stdout=log, stderr=log, cwd=folder)
        # The watcher's input closes when this process ends, however it ends.
        _spawn(stack, ["/bin/sh", "-c", 'read _; kill -9 "$0"', str(self._process.pid)])
        assert self._process.stdin is not None
        with suppress(BrokenPipeError), closing(self._process.stdin) as config:
            config.write(self._configure(folder, port))
        deadline = time.monotonic() + _START_SECONDS
        while True:
            ended = self._process.poll() is not None or time.monotonic() > deadline
            text = os.pread(log.fileno(), 2**16, 0).decode(errors="replace")
            if "ready to accept connections" in text.lower():
                return ""
            if ended:
                return text[-500:] or "it printed nothing"
            time.sleep(0.005)


def _self_signed(host: str) -> tuple[str, str]:
    """A new key, and a certificate for `host`."""
    try:
        name = f"IP:{ipaddress.ip_address(host)}"
    except ValueError:
        name = f"DNS:{host}"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 3650 -subj /CN=distkeras"
    with tempfile.TemporaryDirectory(prefix="distkeras-") as folder:
        command = [*make.split(), "-addext", f"subjectAltName={name}", "-keyout", "key", "-out", "certificate"]
        try:
            subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=_START_SECONDS)
        except (OSError, subprocess.SubprocessError) as error:
            raise RunError(
                f"The run is to be encrypted, but `openssl` could not make a certificate for its private Redis: "
                f"{error}. Install it, pass a rediss:// `redis_url`, or pass `ClusterOptions(encrypt=False)`."
            ) from error
        return Path(folder, "key").read_text(), Path(folder, "certificate").read_text()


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
