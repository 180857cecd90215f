"""An S3 server on loopback, behind a proxy that can drop, delay and refuse requests.

The `bucket` fixture sets the variables in the test's own process, and so in its subprocesses. Reused ranks get them
through `with_variables`.
"""

import itertools
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from typing import NamedTuple

import pytest

from tests.support.s3.proxy import KEY, SECRET, Proxy

_SERVER = """
import logging, sys
from moto.server import ThreadedMotoServer
logging.disable()
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""
_numbers = itertools.count()


def variables_for(port):
    """With these a client looks for nothing elsewhere: not in files, nor at a cloud's metadata address."""
    endpoint = f"http://127.0.0.1:{port}"
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",  # botocore's own retries sleep for seconds
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def with_variables(variables, function, *args):
    os.environ.update(variables)
    return function(*args)


def client_of(port):
    import s3fs

    options = {"endpoint_url": f"http://127.0.0.1:{port}", "client_kwargs": {"region_name": "us-east-1"}}
    return s3fs.S3FileSystem(key=KEY, secret=SECRET, use_listings_cache=False, **options)


@contextmanager
def serving():
    """Gives the port of moto's server, which ends with this process at the latest."""
    command = [sys.executable, "-c", _SERVER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield int(server.stdout.readline())
        finally:
            server.kill()


class Bucket(NamedTuple):
    url: str
    variables: dict  # which lead through the proxy
    proxy: Proxy
    files: object  # an fsspec client that goes straight to the server

    @property
    def name(self):
        return self.url.removeprefix("s3://")

    def listing(self, folder=""):
        start = f"{self.name}/{folder}".rstrip("/")
        return sorted(name.removeprefix(f"{start}/") for name in self.files.find(start))


@pytest.fixture(scope="session")
def s3_server():
    """`SHARDWISE_TEST_S3_PORT` names another server on loopback, such as SeaweedFS."""
    if port := os.environ.get("SHARDWISE_TEST_S3_PORT"):
        yield int(port)
        return
    with serving() as port:
        yield port


@pytest.fixture
def bucket(s3_server, monkeypatch):
    with Proxy(s3_server) as proxy:
        variables = variables_for(proxy.server_port)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        name, files = f"bucket-{time.time_ns()}-{next(_numbers)}", client_of(s3_server)
        files.call_s3("create_bucket", Bucket=name)
        yield Bucket(f"s3://{name}", variables, proxy, files)
