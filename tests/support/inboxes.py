"""A real SMTP server and a webhook on loopback, which can fail as real ones do."""

import json
import re
import socket
import threading
import time
from contextlib import suppress
from email import message_from_bytes, policy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

PASSWORD = "hunter2-sesame"


class _Inbox:
    def __init__(self):
        # None, "refuse" with an error, or "hang up" without one.
        self.failure, self.messages = None, []
        # Called once a message is kept, and before that is acknowledged.
        self.on_message = None

    def keep(self, title, body, **more):
        self.messages.append(SimpleNamespace(title=title, body=body, at=time.monotonic(), **more))
        if self.on_message:
            self.on_message()

    def holding(self, text):
        return [one for one in self.messages if text in one.body]

    def headlines(self):
        return [line for one in self.messages for line in re.findall(r"(?m)^[a-z][\w-]*: .*", one.body)]


class Webhook(_Inbox):
    def __enter__(self):
        inbox = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                with suppress(ValueError, OSError):
                    posted = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                    if not (failure := inbox.failure):
                        inbox.keep(posted["title"], posted["message"], type=posted["type"])
                    if failure != "hang up":
                        self.send_response(503 if failure else 200)
                        self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.05,)).start()
        self.url = f"json://lab:{PASSWORD}@127.0.0.1:{self._server.server_port}/{PASSWORD}"
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class MailServer(_Inbox):
    """It knows every address but nobody@."""

    def __enter__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._server = Controller(
            self, "127.0.0.1", port, authenticator=self._admit, auth_require_tls=False, ready_timeout=60
        )
        self._server.start()
        self.url = f"mailto://lab:{PASSWORD}@127.0.0.1:{port}?from=shore@lab.test&to=ana@lab.test"
        return self

    def __exit__(self, *_):
        self._server.stop()

    def _admit(self, _server, _session, _envelope, _mechanism, login):
        return AuthResult(success=login.password.decode() == PASSWORD, handled=False)

    async def handle_DATA(self, server, _session, envelope):
        if self.failure == "hang up":
            server.transport.abort()
        if self.failure or "nobody@lab.test" in envelope.rcpt_tos:
            return "451 try again later"
        mail = message_from_bytes(envelope.content, policy=policy.default)
        self.keep(mail["Subject"], mail.get_content(), to=envelope.rcpt_tos, type=mail.get_content_type())
        return "250 OK"
