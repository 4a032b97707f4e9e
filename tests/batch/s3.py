"""An S3 server on loopback, which can be told to refuse requests."""

import logging
import os
import secrets
import threading
from contextlib import contextmanager
from unittest import mock

from pyarrow import fs

DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


class S3:
    """A WSGI app around moto's. `refuses(method, path)` is asked about each request, in the server's thread."""

    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app

        self._app = create_backend_app("s3")
        self.refuses = lambda method, path: False

    def __call__(self, environ, start_response):
        if not self.refuses(environ["REQUEST_METHOD"], environ["PATH_INFO"]):
            return self._app(environ, start_response)
        start_response("403 Forbidden", [("Content-Type", "application/xml")])
        return [DENIED]

    def new_bucket(self):
        """Its URL."""
        self.fs.create_dir(name := f"bucket-{secrets.token_hex(4)}")
        return f"s3://{name}"

    def read(self, url):
        with self.fs.open_input_stream(url.removeprefix("s3://"), compression=None) as stream:
            return stream.read()

    def write(self, url, data):
        with self.fs.open_output_stream(url.removeprefix("s3://"), compression=None) as stream:
            stream.write(data)

    def files(self, url):
        """The paths of the files below a URL, relative to it."""
        folder = url.removeprefix("s3://")
        found = self.fs.get_file_info(fs.FileSelector(folder, recursive=True, allow_not_found=True))
        return sorted(info.path.removeprefix(f"{folder}/") for info in found if info.is_file)


@contextmanager
def s3_server():
    """Starts the server, and sets the environment so that no client looks for another, or for real credentials."""
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    settings = {
        "AWS_ACCESS_KEY_ID": "made-up",
        "AWS_SECRET_ACCESS_KEY": "made-up",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    with mock.patch.dict(os.environ, others | settings, clear=True):
        s3 = S3()
        server = make_server("127.0.0.1", 0, s3, threaded=True)
        os.environ["AWS_ENDPOINT_URL"] = endpoint = f"http://127.0.0.1:{server.port}"
        s3.environment = settings | {"AWS_ENDPOINT_URL": endpoint}  # for a process that does not inherit this one's
        s3.fs = fs.S3FileSystem(
            access_key="made-up",
            secret_key="made-up",
            region="us-east-1",
            endpoint_override=endpoint,
            allow_bucket_creation=True,
        )
        thread = threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True)
        thread.start()
        try:
            yield s3
        finally:
            server.shutdown()
            thread.join()
