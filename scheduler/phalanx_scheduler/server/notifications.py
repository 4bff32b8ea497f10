"""Tells owners what has become of their jobs, by webhook and by mail.

A message is committed with the event that it tells of, and forgotten once its receiver has taken it. So a
restart loses none, and repeats only one that was on its way. Each receiver has a task of its own, so one that
is slow or dead delays nothing else.
"""

import asyncio
import contextlib
import smtplib
import ssl
import threading
from email.message import EmailMessage
from email.utils import formatdate
from enum import Enum, auto
from html import escape
from urllib.parse import unquote, urlsplit

import aiohttp
import structlog

from phalanx_scheduler.core.outcome import Note, Outcome
from phalanx_scheduler.model.jobs import EXIT_TIME_LIMIT, Job
from phalanx_scheduler.model.messages import Message, Receiver
from phalanx_scheduler.model.settings import DAY_S, Notifications
from phalanx_scheduler.server import privacy
from phalanx_scheduler.server.driver import Driver
from phalanx_scheduler.store import StoreError

ARRAYS_REMEMBERED = 10_000
READ_AT_ONCE = 100
SEND_S = 10.0
RETRY_FIRST_S, RETRY_MAX_S = 1.0, 300.0
GIVE_UP_AFTER_S = DAY_S

log = structlog.get_logger()


class _Trouble(Enum):
    OUTAGE = auto()  # No message would get through.
    PUT_OFF = auto()  # This one may get through later, and must not hold up those behind it.
    REFUSED = auto()


class Notifier:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._has_news = {receiver: asyncio.Event() for receiver in Receiver}
        self._told_of_arrays: dict[int, set[str]] = {}
        self._epoch = driver.state.epoch

    def add_messages(self, outcome: Outcome) -> None:
        state = self._driver.state
        if state.epoch != self._epoch:  # A commit has failed, and may have taken messages with it.
            self._epoch, self._told_of_arrays = state.epoch, {}
        settings = state.settings.notify
        for note in outcome.notes if settings.are_on else ():
            job = outcome.jobs.get(note.job_id or 0)
            if job and (job.spec.notify or note.kind == "job-idle") and (message := self._message(job, note)):
                for receiver in _receivers(settings):
                    outcome.messages.append((receiver, message))
                    self._has_news[receiver].set()

    async def run(self) -> None:
        await asyncio.gather(*map(self._keep_sending, Receiver))

    def _message(self, job: Job, note: Note) -> Message | None:
        state, element = self._driver.state, job.submission.element
        events, words = _events(job, note)
        job_id, subject = job.id, f"Job {job.id} ({job.name}) {words}"
        if element and not (job.spec.batch and "mail-each" in job.spec.batch.options):
            # An array gets one message of each kind, and its end is that of its last job.
            is_over = element.array_id not in state.jobs.arrays
            told = self._told_of_arrays.setdefault(element.array_id, set())
            events = [each for each in events if each not in told and (is_over or each != "end")]
            told.update(events)
            job_id = element.array_id
            if events == ["end"]:
                subject = f"Array {job_id} ({job.name}) has ended"
            if len(self._told_of_arrays) > ARRAYS_REMEMBERED:
                del self._told_of_arrays[next(iter(self._told_of_arrays))]
        # The notice of idle GPUs is the site's, so it goes out whatever the owner has asked for.
        if event := next((each for each in events if each in (*job.spec.notify, "idle")), None):
            owner, public = (
                job.submission.owner,
                privacy.reason(state, job, None) if job.status.state.ended else "",
            )
            return Message(
                note.at,
                job_id,
                job.name,
                owner,
                job.spec.notify_to or owner,
                event,
                subject,
                note.text,
                public,
            )
        return None

    async def _keep_sending(self, receiver: Receiver) -> None:
        """Messages that were put off are passed over until the next round."""
        driver, has_news = self._driver, self._has_news[receiver]
        put_off_id, round_ends_at = 0, 0.0
        while True:
            if driver.clock.now() >= round_ends_at:
                put_off_id, round_ends_at = 0, driver.clock.now() + RETRY_MAX_S
            has_news.clear()
            try:
                async with driver.settled():
                    waiting = await driver.on_disk(driver.store.messages, receiver, put_off_id, READ_AT_ONCE)
                for message_id, message in waiting:
                    if await self._send(receiver, message):
                        async with driver.settled():
                            await driver.on_disk(driver.store.forget_message, message_id)
                    else:
                        put_off_id = message_id
            except StoreError:  # The driver notices a failed store too, and reports it.
                await asyncio.sleep(RETRY_FIRST_S)
                continue
            if not waiting:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(has_news.wait(), round_ends_at - driver.clock.now())

    async def _send(self, receiver: Receiver, message: Message) -> bool:
        """Wait out any trouble of the receiver's. Return False if it has put off this one message."""
        driver, pause_s = self._driver, RETRY_FIRST_S
        send = _post if receiver is Receiver.WEBHOOK else _mail
        while driver.clock.now() < message.at + GIVE_UP_AFTER_S:
            if receiver not in _receivers(driver.settings.notify):
                break
            try:
                await send(driver.settings.notify, message)
                return True
            except (OSError, ValueError, aiohttp.ClientError) as error:
                # The error's own words may quote the address.
                status = getattr(error, "status", None) or getattr(error, "smtp_code", None)
                log.warning(
                    "notification-failed", job=message.job_id, error=type(error).__name__, status=status
                )
                if (trouble := _trouble(error)) is _Trouble.PUT_OFF:
                    return False
                if trouble is _Trouble.REFUSED:
                    break
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, RETRY_MAX_S)
        log.warning("notification-dropped", job=message.job_id, receiver=receiver.value)
        return True


def _receivers(settings: Notifications) -> list[Receiver]:
    addresses = {Receiver.WEBHOOK: settings.webhook, Receiver.SMTP: settings.smtp}
    return [receiver for receiver, address in addresses.items() if address]


def _trouble(error: Exception) -> _Trouble:
    match error:
        case smtplib.SMTPRecipientsRefused():
            is_final = all(code >= 500 for code, _ in error.recipients.values())
            return _Trouble.REFUSED if is_final else _Trouble.PUT_OFF
        case smtplib.SMTPDataError():
            return _Trouble.REFUSED if error.smtp_code >= 500 else _Trouble.PUT_OFF
        case aiohttp.ClientResponseError(status=400 | 413 | 422) | smtplib.SMTPNotSupportedError():
            return _Trouble.REFUSED
        case OSError() | aiohttp.ClientError():
            return _Trouble.OUTAGE
    return _Trouble.REFUSED


def _events(job: Job, note: Note) -> tuple[list[str], str]:
    """Return the events that a note stands for, the most particular first, and words for it."""
    match note.kind:
        case "job-running" if job.status.attempts_made == 1:
            return ["begin"], "has begun"
        case "job-queued" if job.status.attempts_made and note.text != "resumed":
            return ["restart"], "will restart"
        case "job-idle":
            return ["idle"], "has idle GPUs, which will be reclaimed"
        case "job-succeeded":
            return ["end"], "has succeeded"
        case "job-cancelled":
            return ["fail", "end"], "was cancelled"
        case "job-failed" if job.status.exit_code == EXIT_TIME_LIMIT:
            return ["time-limit", "fail", "end"], "has reached its time limit"
        case "job-failed":
            return ["fail", "end"], f"has failed with status {job.status.exit_code}"
    return [], ""


async def _post(settings: Notifications, message: Message) -> None:
    body = {
        # Chat services show this field, and would take a name such as <!channel> for markup.
        "text": escape(f"{message.owner}: {message.headline}", quote=False),
        "job": message.job_id,
        "name": message.name,
        "owner": message.owner,
        "event": message.event,
        "reason": message.public_reason,
    }
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(SEND_S), raise_for_status=True) as session:
        (await session.post(settings.webhook, json=body, allow_redirects=False)).release()


async def _mail(settings: Notifications, message: Message) -> None:
    mail = EmailMessage()
    mail["From"], mail["Date"] = f"phalanx@{settings.domain}", formatdate()
    mail["To"] = message.to if "@" in message.to else f"{message.to}@{settings.domain}"
    mail["Subject"] = " ".join(message.headline.split())
    mail.set_content(
        f"{message.headline}.\n{message.reason}\n\n`phalanx status {message.job_id}` says more.\n"
    )
    loop, errors, is_done = asyncio.get_running_loop(), list[Exception](), asyncio.Event()

    def deliver() -> None:
        try:
            _deliver(settings.smtp, mail)
        except (OSError, ValueError) as error:
            errors.append(error)
        with contextlib.suppress(RuntimeError):  # The scheduler has stopped meanwhile.
            loop.call_soon_threadsafe(is_done.set)

    # The loop's own threads would be waited for when the scheduler stops.
    threading.Thread(target=deliver, daemon=True).start()
    await is_done.wait()
    if errors:
        raise errors[0]


def _deliver(address: str, mail: EmailMessage) -> None:
    url, tls = urlsplit(address), ssl.create_default_context()
    host, port = url.hostname or "", url.port or 0
    if url.scheme == "smtps":
        server: smtplib.SMTP = smtplib.SMTP_SSL(host, port, timeout=SEND_S, context=tls)
    else:
        server = smtplib.SMTP(host, port, timeout=SEND_S)
    with server:
        if url.username:
            if url.scheme == "smtp":  # A password never travels in the clear.
                server.starttls(context=tls)
            server.login(unquote(url.username), unquote(url.password or ""))
        server.send_message(mail)
