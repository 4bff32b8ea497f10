"""Messages by webhook and by mail, to real servers on loopback."""

import contextlib
import http.server
import json
import socket
import threading

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.handlers import Message

from phalanx import InputError
from tests.support.live import until


@contextlib.contextmanager
def receivers(status=lambda post: 204):
    posts, mails = [], []

    class Hook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            post = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if (answer := status(post)) == 204:
                posts.append(post)
            self.send_response(answer)
            self.end_headers()

    class Mailbox(Message):
        async def handle_RCPT(self, server, session, envelope, address, options):
            envelope.rcpt_tos.append(address)
            return "450 Try again later" if address.startswith("nobody@") else "250 OK"

        def handle_message(self, message):
            mails.append((message["To"], message["Subject"]))

    with socket.create_server(("127.0.0.1", 0)) as free:
        mail = Controller(Mailbox(), hostname="127.0.0.1", port=free.getsockname()[1])
    mail.start()
    with http.server.HTTPServer(("127.0.0.1", 0), Hook) as hook:
        threading.Thread(target=hook.serve_forever, daemon=True).start()
        addresses = (
            f"notify.webhook=http://127.0.0.1:{hook.server_port}/",
            f"notify.smtp=smtp://127.0.0.1:{mail.port}",
        )
        try:
            yield (*addresses, "notify.domain=example.org"), posts, mails
        finally:
            hook.shutdown()
            mail.stop()


def test_owners_hear_of_what_they_asked_for(start_slurm):
    with receivers() as (settings, posts, mails):
        slurm = start_slurm(nodes=1, scheduler_settings=settings)
        slurm.wait(slurm.submit("true", notify="fail"))
        slurm.wait(
            slurm.submit(
                "sh", "-c", "echo secret; exit 3", name="<!channel>", notify="Begin,fail", notify_to="ada"
            )
        )
        slurm.wait(slurm.sbatch("true", "-J sweep --array=1-3 --mail-type=END --mail-user=bob@lab.example"))
        until(lambda: len(posts) == len(mails) == 3)

    assert mails == [
        ("ada@example.org", "Job 2 (<!channel>) has begun"),
        ("ada@example.org", "Job 2 (<!channel>) has failed with status 3"),
        ("bob@lab.example", "Array 3 (sweep) has ended"),
    ]
    assert [(post["job"], post["event"]) for post in posts] == [(2, "begin"), (2, "fail"), (3, "end")]
    assert "<" not in posts[1]["text"] and "secret" not in str(posts)


def test_a_receiver_that_never_answers_holds_up_neither_jobs_nor_the_other(start_slurm):
    with receivers() as (settings, posts, _), socket.create_server(("127.0.0.1", 0)) as silent:
        stuck = f"notify.smtp=smtp://127.0.0.1:{silent.getsockname()[1]}"
        slurm = start_slurm(nodes=1, scheduler_settings=(settings[0], stuck, settings[2]))

        states = [slurm.wait(slurm.submit("true", notify="all")).state for _ in range(5)]

        until(lambda: [post["event"] for post in posts].count("end") == 5)
    assert states == ["succeeded"] * 5


def test_messages_outlast_an_outage_and_a_crash_and_one_that_is_refused_holds_up_none(start_slurm):
    statuses = dict.fromkeys((1, 2, 3), 503)
    with receivers(lambda post: statuses.get(post["job"], 204)) as (settings, posts, _):
        slurm = start_slurm(nodes=1, scheduler_settings=settings[:1])
        for _ in statuses:
            slurm.wait(slurm.submit("true", notify="end"))

        slurm.kill_scheduler()
        statuses = {2: 400}
        slurm.up()
        until(lambda: len(posts) == 2)
        slurm.wait(slurm.submit("true", notify="end"))
        until(lambda: len(posts) == 3)

    assert [post["job"] for post in posts] == [1, 3, 4]


def test_mail_that_is_put_off_holds_up_no_other(start_slurm):
    with receivers() as (settings, _, mails):
        slurm = start_slurm(nodes=1, scheduler_settings=settings[1:])
        for name in ("nobody", "ada"):
            slurm.wait(slurm.submit("true", notify="end", notify_to=name))

        assert until(lambda: mails) == [("ada@example.org", "Job 2 (true) has succeeded")]


def test_a_cluster_that_sends_nothing_says_so(slurm):
    with pytest.raises(InputError, match="sends no messages"):
        slurm.submit("true", notify="end")
