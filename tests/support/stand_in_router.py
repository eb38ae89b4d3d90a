"""A program that passes for TGI's router, and reports on GET /started how it was started."""

import json
import os
import shlex
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

FLAGS = """
--api-key --cors-allow-origin --disable-grammar-support --hostname --json-output --master-shard-uds-path
--max-batch-prefill-tokens --max-batch-size --max-batch-total-tokens --max-best-of --max-client-batch-size
--max-concurrent-requests --max-input-tokens --max-stop-sequences --max-top-n-tokens --max-total-tokens
--max-waiting-tokens --otlp-endpoint --otlp-service-name --payload-limit --port --prometheus-port
--tokenizer-config-path --tokenizer-name --usage-stats --validation-workers --waiting-served-ratio
"""


def write_router(
    folder, name="text-generation-router", version="text-generation-router-v3 3.3.7", flags=FLAGS
):
    path = folder / name
    path.write_text(
        f"""#!/bin/sh
case "$1" in
--help) echo {shlex.quote(flags)} ;;
--version) echo {version} ;;
*) exec {shlex.quote(sys.executable)} -I {shlex.quote(__file__)} router "$@" ;;
esac
"""
    )
    path.chmod(0o755)
    return path


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(
            json.dumps({"argv": sys.argv[2:], "env": dict(os.environ), "cwd": os.getcwd()}).encode()
        )
        if self.path == "/panic":
            print(
                "thread 'tokio-runtime-worker' panicked at backends/v3/src/backend.rs:430:14:",
                file=sys.stderr,
            )

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    flags = dict(argument.partition("=")[::2] for argument in sys.argv[2:])
    if os.path.exists(flags["--master-shard-uds-path"] + ".refuse"):
        sys.exit("Error: told to refuse")
    HTTPServer(("127.0.0.1", int(flags["--port"])), _Handler).serve_forever()
