"""A real MQTT broker on loopback, and a client that is no part of Phalanx to talk to it."""

import getpass
import json
import os
import shutil
import signal
import socket
import subprocess

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from tests.support.live import until
from tests.support.needs import need


def program(name):
    found = shutil.which(name, path=f"{os.environ.get('PATH', '')}:/usr/sbin")
    need(found, f"{name} is not installed")
    return found


class Mosquitto:
    """It forgets everything when it stops, and comes back on the same port."""

    def __init__(self, directory):
        self._program = program("mosquitto")
        self.directory = directory
        self.log = directory / "mosquitto.log"
        directory.mkdir(parents=True)
        # Bound but not listening: nobody else is given the port, and while the broker is down it refuses.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.port = self._reservation.getsockname()[1]
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self._options = {"user": getpass.getuser(), "allow_anonymous": "true", "log_type": "all"}
        self._process = None
        self._peers = []

    def require_passwords(self, passwords, acl=None):
        file = self.directory / "passwords"
        file.write_text("".join(f"{user}:{password}\n" for user, password in passwords.items()))
        subprocess.run([program("mosquitto_passwd"), "-U", file], check=True, capture_output=True)
        self._options |= {"allow_anonymous": "false", "password_file": file}
        if acl:
            (self.directory / "acl").write_text(acl)
            self._options["acl_file"] = self.directory / "acl"

    def require_tls(self):
        """Returns the files that a client needs, under their names in the settings."""
        server, server_key = self.certificate("server")
        client, client_key = self.certificate("client")
        self._options |= {"certfile": server, "keyfile": server_key}
        self._options |= {"cafile": client, "require_certificate": "true"}
        self.url = f"mqtts://127.0.0.1:{self.port}"
        return {"ca_file": server, "cert_file": client, "key_file": client_key}

    def certificate(self, name):
        """Self-signed, and its key."""
        certificate, key = (str(self.directory / f"{name}.{suffix}") for suffix in ("crt", "key"))
        request = "req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256"
        names = f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        command = [program("openssl"), *request.split(), *names.split(), "-out", certificate, "-keyout", key]
        subprocess.run(command, check=True, capture_output=True)
        return certificate, key

    def start(self):
        lines = [f"listener {self.port} 127.0.0.1", *(f"{k} {v}" for k, v in self._options.items())]
        settings, log = self.directory / "mosquitto.conf", self.log
        settings.write_text("\n".join(lines) + "\n")
        with log.open("w") as output:
            self._process = subprocess.Popen([self._program, "-c", settings], stdout=output, stderr=output)
        until(lambda: " running" in log.read_text() or self._process.poll() is not None)
        assert self._process.poll() is None, log.read_text()
        return self

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()
        while self._peers:
            self._peers.pop().close()

    def close(self):
        self.kill()
        self._reservation.close()

    def peer(self, watching=None, login=None):
        self._peers.append(peer := Peer(self.port, watching, login))
        return peer


class Peer:
    """Plays a facility's sensors or a site's dashboard, in MQTT 3.1.1 as most of those do."""

    def __init__(self, port, watching, login):
        self.messages = []
        subscribed = []
        self._client = Client(CallbackAPIVersion.VERSION2, reconnect_on_failure=False)
        self._client.on_message = lambda _client, _data, message: self.messages.append(message)
        self._client.on_subscribe = lambda *_: subscribed.append(True)
        if login:
            self._client.username_pw_set(*login)
        self._client.connect("127.0.0.1", port)
        self._client.loop_start()
        until(self._client.is_connected)
        if watching:
            self._client.subscribe(watching, qos=1)
            until(lambda: subscribed)

    def publish(self, topic, payload, *, qos=1, retain=False):
        """At QoS 1, the broker has it on return."""
        content = payload if isinstance(payload, bytes) else json.dumps(payload)
        sending = self._client.publish(topic, content, qos, retain)
        if qos:
            sending.wait_for_publish(60)
            assert sending.is_published()

    def seen(self, topic):
        return [json.loads(message.payload) for message in list(self.messages) if message.topic == topic]

    def close(self):
        self._client.disconnect()
        self._client.loop_stop()
