"""The real UM-Bridge server on a free loopback port, which it prints. Negative slopes pick ways to fail.

    python umbridge_server.py GAIN_FILE WORKER_COUNT

The config keys `hang_seconds`, `run_seconds` and `metadata_seconds` add delays. /moved redirects to the root.
"""

import socket
import sys
import time
from pathlib import Path

import umbridge
from aiohttp import web


class Line(umbridge.Model):
    def __init__(self, name, row_count):
        super().__init__(name)
        self.row_count = row_count

    def get_input_sizes(self, config):
        time.sleep(config.get("metadata_seconds", 0))
        return [1, self.row_count] if self.row_count else [1]

    def get_output_sizes(self, config):
        return [self.row_count or len(config["x"])]

    def supports_evaluate(self):
        return True

    def __call__(self, parameters, config):
        slope = parameters[0][0] * float(Path(sys.argv[1]).read_text())
        values = [slope * x for x in (parameters[1] if self.row_count else config["x"])]
        if slope == -1:
            values[1:3] = float("nan"), -float("inf")
        if slope == -2:
            time.sleep(config.get("hang_seconds", 60))
        time.sleep(config.get("run_seconds", 0))
        if slope == -3:
            raise ValueError("too stiff")
        return [values]


# serve_models listens on every interface and has no option to do otherwise.
listener = socket.create_server(("127.0.0.1", 0))
run_app = web.run_app


async def redirect_to_root(request):
    raise web.HTTPPermanentRedirect(f"/{request.match_info['endpoint']}")


async def redirect_to_self(request):
    raise web.HTTPTemporaryRedirect(request.path)


def run_on_loopback(app, port):
    app.router.add_route("*", "/moved/{endpoint}", redirect_to_root)
    app.router.add_route("*", "/loop/{endpoint}", redirect_to_self)
    run_app(app, sock=listener, print=lambda _: print(port, flush=True))


web.run_app = run_on_loopback
models = [Line("point", 1), Line("curve", 4), Line("fixed", 0)]
umbridge.serve_models(models, port=listener.getsockname()[1], max_workers=int(sys.argv[2]))
