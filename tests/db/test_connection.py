"""TLS and unix sockets."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from gpu_accounting.config import parse_config
from gpu_accounting.db.connection import connect
from gpu_accounting.delivery.deliver import Delivery
from gpu_accounting.errors import SourceError
from tests.support import server as servers
from tests.support.samples import END, START, record
from tests.support.slurmdb import SlurmDb

pytestmark = pytest.mark.database


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """Two CAs, and the first one's certificate for a server at 127.0.0.1."""
    if not shutil.which("openssl"):
        pytest.skip("certificates need openssl")
    directory = tmp_path_factory.mktemp("keys")
    (directory / "names").write_text("subjectAltName = IP:127.0.0.1\nauthorityKeyIdentifier = keyid\n")
    request = "req -newkey rsa:2048 -nodes -subj /CN={0} -keyout {0}.key -out {0}.pem"
    for words in [
        *(request.format(ca) + " -x509 -addext keyUsage=critical,keyCertSign" for ca in ("ours", "other")),
        request.format("request"),
        "x509 -req -in request.pem -CA ours.pem -CAkey ours.key -set_serial 1 -extfile names -out db.pem",
    ]:
        subprocess.run(["openssl", *words.split()], cwd=directory, check=True, capture_output=True)
    return directory


@pytest.fixture(scope="module", params=["mariadb", "mysql"])
def secured(request, keys):
    """A database whose writer must use TLS."""
    if not servers.find(request.param):
        pytest.skip(f"no {request.param} server is installed; make test says how to get one")
    options = [f"--ssl-cert={keys}/db.pem", f"--ssl-key={keys}/request.key"]
    with (
        tempfile.TemporaryDirectory() as directory,
        servers.Server(Path(directory, "db"), request.param, options) as server,
    ):
        db = SlurmDb(server)
        db.sql(f"ALTER USER {db.writer} REQUIRE SSL")
        yield db


def delivered(db, text):
    key = db.add_job(1234, START, END)
    config = parse_config(text, "test.conf")
    with connect(config) as database:
        Delivery(database, config).deliver(record())
    return '"utilization":80.0' in db.comment(key)


def refusal(text):
    with pytest.raises(SourceError) as caught, connect(parse_config(text, "test.conf")):
        pass
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_record_is_delivered_over_tls(secured, keys):
    assert delivered(secured, f"{secured.settings()}ssl_ca = {keys}/ours.pem")


@pytest.mark.parametrize(
    ("ca", "name"), [("other", "127.0.0.1"), ("absent", "127.0.0.1"), ("ours", "localhost")]
)
def test_a_wrong_ca_or_name_is_refused(secured, keys, ca, name):
    assert "check ssl_ca in test.conf" in refusal(
        f"{secured.settings()}ssl_ca = {keys}/{ca}.pem\nhost = {name}"
    )


def test_a_server_without_tls_is_refused_once_a_ca_is_named(keys):
    if not servers.find("mariadb"):
        pytest.skip("no mariadb server is installed; make test says how to get one")
    with (
        tempfile.TemporaryDirectory() as directory,
        servers.Server(Path(directory, "db"), options=["--skip-ssl"]) as server,
    ):
        db = SlurmDb(server)
        assert "check ssl_ca in test.conf" in refusal(f"{db.settings()}ssl_ca = {keys}/ours.pem")
        assert delivered(db, db.settings())


@pytest.mark.parametrize("kind", ["mariadb", "mysql"])
def test_a_unix_socket_takes_the_place_of_host_and_port(make_db, kind):
    db = make_db(kind=kind)
    db.sql(f"RENAME USER {db.writer} TO {db.writer}@localhost")  # which TCP from 127.0.0.1 does not match
    assert "check user and password" in refusal(db.settings())
    assert delivered(db, f"{db.settings()}unix_socket = {db.server.socket}")
    assert f"at {db.server.socket}.gone failed" in refusal(
        f"{db.settings()}unix_socket = {db.server.socket}.gone"
    )
