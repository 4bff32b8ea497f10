"""A real PostgreSQL on loopback, which asks for a password and gives Phalanx no more rights than it needs."""

import contextlib
import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil
import psycopg

from tests.support.accounts import as_nobody
from tests.support.live import until
from tests.support.needs import need

PASSWORD = "correct-horse-battery"
MEMORY = "/dev/shm"


def programs():
    """Debian keeps them off the PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: -float(path.parent.name))
    found = shutil.which("initdb", path=os.pathsep.join([*map(str, debian), os.environ.get("PATH", "")]))
    need(found, "PostgreSQL is not installed")
    return Path(found).resolve().parent


class Postgres:
    """It comes back on the same port, with what it had."""

    def __init__(self, syncs=False):
        """Without `syncs` it is much faster, and still loses nothing unless the machine itself crashes."""
        self._syncs = syncs
        self._programs = programs()
        # Not under pytest's directory, which only its owner may enter.
        in_memory = not syncs and os.path.isdir(MEMORY) and shutil.disk_usage(MEMORY).free > 1 << 30
        self._directory = Path(
            tempfile.mkdtemp(prefix="phalanx-postgres-", dir=MEMORY if in_memory else None)
        )
        self._as_owner = []
        if os.geteuid() == 0:  # As which it refuses to run.
            nobody = pwd.getpwnam("nobody")
            os.chown(self._directory, nobody.pw_uid, nobody.pw_gid)
            self._as_owner = as_nobody()
        # Bound but not listening: nobody else is given the port, and while the server is down it refuses.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.port = self._reservation.getsockname()[1]
        self._names = (f"db{number}" for number in itertools.count(1))
        self._process = None

    def __enter__(self):
        flags = "-D data -U admin -E UTF8 --no-locale --no-sync --auth-local trust --auth-host scram-sha-256"
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            made = subprocess.run(
                [*self._as_owner, self._programs / "initdb", *flags.split()],
                capture_output=True,
                text=True,
                cwd=self._directory,
            )
            assert made.returncode == 0, made.stderr
            self.start()
            self.sql(f"CREATE ROLE phalanx LOGIN PASSWORD '{PASSWORD}'")
            on_failure.pop_all()
        return self

    def __exit__(self, *_):
        self.stop()
        self._reservation.close()
        shutil.rmtree(self._directory)

    def new_database(self, options=""):
        """Its URL."""
        self.sql(f"CREATE DATABASE {(name := next(self._names))} OWNER phalanx {options}")
        return f"postgresql://phalanx:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def connect(self, url="postgres"):
        """To a database, as its administrator."""
        return psycopg.connect(
            host=str(self._directory),
            port=self.port,
            user="admin",
            dbname=url.rpartition("/")[2],
            options="-c search_path=phalanx",
            autocommit=True,
        )

    def sql(self, statement, url="postgres"):
        with self.connect(url) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def start(self):
        flags = f"-D data -h 127.0.0.1 -p {self.port} -k {self._directory} -c fsync={self._syncs}"
        log = self._directory / "log"
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [*self._as_owner, self._programs / "postgres", *flags.split()],
                stdout=output,
                stderr=output,
                cwd=self._directory,
            )
        until(lambda: "ready to accept connections" in log.read_text() or self._process.poll() is not None)
        assert self._process.poll() is None, log.read_text()

    def stop(self):
        """As in a crash: it recovers from its log when it starts again."""
        if self._process and self._process.poll() is None:
            self._signal(signal.SIGCONT)
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()

    @contextlib.contextmanager
    def frozen(self):
        self._signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal(signal.SIGCONT)

    def _signal(self, number):
        self._process.send_signal(number)
        for child in psutil.Process(self._process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                child.send_signal(number)
