"""A real MariaDB or MySQL server on loopback, in a directory of its own."""

import contextlib
import getpass
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import mysql.connector

PROJECT = Path(__file__).resolve().parents[2]


def find(kind):
    """The server's program, or None. `make test` fetches MySQL into build/."""
    if kind == "mysql":
        return shutil.which(os.environ.get("TEST_MYSQLD") or str(PROJECT / "build/mysql/bin/mysqld"))
    return shutil.which(os.environ.get("TEST_MARIADBD") or "mariadbd", path=os.environ["PATH"] + ":/usr/sbin")


class Server:
    def __init__(self, directory, kind="mariadb", options=()):
        self.kind = kind
        self.directory = Path(directory)
        self.socket = str(self.directory / "socket")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._common = [
            "--no-defaults",
            f"--datadir={self.directory / 'data'}",
            f"--user={getpass.getuser()}",
        ]
        # A server that starts deletes the temporary tables that it finds, whoever made them.
        self._common.append(f"--tmpdir={self.directory}")
        self._options = list(options)
        self._process = None

    def __enter__(self):
        self.directory.mkdir(parents=True, exist_ok=True)
        if self.kind == "mysql":
            setup = [find("mysql"), *self._common, "--initialize-insecure"]
        else:
            setup = ["mariadb-install-db", *self._common, "--auth-root-authentication-method=normal"]
            setup += ["--skip-test-db", "--force"]
        subprocess.run(setup, check=True, capture_output=True)
        self.start()
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGKILL)
        shutil.rmtree(self.directory / "data")

    def start(self):
        own = [
            "--bind-address=127.0.0.1",
            f"--port={self.port}",
            f"--socket={self.socket}",
            "--skip-name-resolve",
        ]
        own += [
            "--innodb-lock-wait-timeout=900",
            *(["--mysqlx=OFF", "--skip-log-bin"] * (self.kind == "mysql")),
        ]
        with (self.directory / "log").open("a") as log:
            self._process = subprocess.Popen(
                [find(self.kind), *self._common, *own, *self._options], stdout=log, stderr=log
            )
        deadline = time.monotonic() + 60
        while True:
            try:
                return self.connect().close()
            except mysql.connector.Error:
                assert self._process.poll() is None, (self.directory / "log").read_text()
                assert time.monotonic() < deadline
                time.sleep(0.05)

    def stop(self, how=signal.SIGTERM):
        self._process.send_signal(how)
        self._process.wait()

    @contextlib.contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextlib.contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self._process.pid, os.WSTOPPED)  # its threads do not all stop at once
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def connect(self, user="root", **options):
        return mysql.connector.connect(
            unix_socket=self.socket,
            user=user,
            autocommit=True,
            charset="utf8mb4",
            collation="utf8mb4_general_ci",
            use_pure=True,
            **options,
        )
