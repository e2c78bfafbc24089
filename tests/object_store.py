"""An S3 server on 127.0.0.1 that counts fetches, and rclone over it with dummy keys."""

import contextlib
import logging
import os
import subprocess
import threading

from daemons import mounts_at
from moto.moto_server.werkzeug_app import create_backend_app
from support import wait_until
from werkzeug.serving import make_server


class ObjectStore:
    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.application = create_backend_app("s3")
        self.fetches = 0
        self.server = make_server("127.0.0.1", 0, self.answer, threaded=True)
        threading.Thread(target=self.server.serve_forever, args=[0.02], daemon=True).start()
        remote = {
            "TYPE": "s3",
            "PROVIDER": "Other",
            "ENV_AUTH": "false",
            "ACCESS_KEY_ID": "dummy",
            "SECRET_ACCESS_KEY": "dummy",
            "REGION": "us-east-1",
            "ENDPOINT": f"http://127.0.0.1:{self.server.port}",
        }
        # Nothing else of the environment is passed on, so no real keys, settings or proxy can be used.
        self.environment = {f"RCLONE_CONFIG_STORE_{key}": value for key, value in remote.items()}
        self.environment |= {"PATH": os.environ["PATH"], "HOME": "/nonexistent", "RCLONE_CONFIG": os.devnull}

    def answer(self, request, start_response):
        self.fetches += request["REQUEST_METHOD"] == "GET" and not request["QUERY_STRING"]
        return self.application(request, start_response)

    def rclone(self, *arguments):
        subprocess.run(["rclone", "-q", *arguments], env=self.environment, check=True, timeout=120)

    @contextlib.contextmanager
    def mounted(self, remote, folder, *flags):
        with subprocess.Popen(["rclone", "-q", "mount", remote, folder, *flags], env=self.environment) as process:
            try:
                wait_until(lambda: mounts_at(folder) or process.poll() is not None)
                assert process.poll() is None
                yield folder
            finally:
                subprocess.run(["fusermount3", "-uzq", folder], check=False)
                process.terminate()

    def close(self):
        self.server.shutdown()
