"""Real hubs on loopback. FLOWHUB_BINARY names the program, by default the debug build."""

import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

import flowhub

ROOT = Path(__file__).parents[3]
BINARY = os.environ.get("FLOWHUB_BINARY", ROOT / "target/debug/flowhub")
# No wait in a passing test comes near it, however busy the machine is.
PATIENCE = 30

for variable in [name for name in os.environ if name.startswith("FLOWHUB_")]:
    del os.environ[variable]


class Hub:
    def __init__(self, directory):
        self.directory = directory
        self.credential = directory / "state/operator.toml"
        self.environment = os.environ | {"FLOWHUB_STATE_DIR": str(directory / "state")}
        self.start("127.0.0.1:0")
        with self.connect() as client:
            self.address = client.link().hub

    def start(self, address):
        self.process = subprocess.Popen(
            [BINARY, "serve", "--listen", address, "--shards", "1", "--http", "off"],
            env=self.environment,
        )
        self.run("ping", "--wait", f"{PATIENCE}s")

    def stop(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def run(self, *arguments):
        subprocess.run([BINARY, *arguments], env=self.environment, check=True)

    def enroll(self, name):
        path = self.directory / f"{uuid.uuid4().hex}.toml"
        self.run("enroll", name, "--out", path)
        return path

    def connect(self):
        return flowhub.connect(self.credential, timeout=PATIENCE)

    def python(self, *arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, "-u", *arguments]
        return subprocess.Popen(command, env=self.environment, cwd=self.directory, **pipes)


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    hub = Hub(tmp_path_factory.mktemp("hub"))
    yield hub
    hub.stop()


@pytest.fixture
def own_hub(tmp_path):
    """For a test that stops it."""
    hub = Hub(tmp_path)
    yield hub
    hub.stop()


@pytest.fixture
def client(hub):
    with hub.connect() as client:
        yield client


@pytest.fixture
def name():
    return f"/r{uuid.uuid4().hex}/flow"


@pytest.fixture
def python(hub):
    """Starts Python programs that find the hub, and ends any that the test leaves."""
    started = []

    def start(*arguments):
        started.append(hub.python(*arguments))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()
