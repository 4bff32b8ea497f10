"""Seals a node's stream from end to end, so that the relay that carries it can neither read nor change it.

The key comes from the digest of the node's token, which only the node and the scheduler know, and from a
nonce of each. Messages are numbered, so one that is dropped, repeated or moved breaks the seal.
"""

import hmac
import itertools

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM


class Seal:
    def __init__(self, token_digest: str, challenge: bytes, nonce: bytes, *, is_node: bool) -> None:
        salt = b"phalanx relay %d %s%s" % (len(challenge), challenge, nonce)
        self._cipher = AESGCM(hmac.digest(token_digest.encode(), salt, "sha256"))
        # The node has the odd numbers, so that no message can be sent back to its writer.
        self._sent, self._received = itertools.count(is_node, 2), itertools.count(not is_node, 2)

    def close(self, message: bytes) -> bytes:
        return self._cipher.encrypt(next(self._sent).to_bytes(12), message, None)

    def open(self, sealed: bytes) -> bytes | None:
        """Returns None unless this is the next message that the other end sealed."""
        try:
            return self._cipher.decrypt(next(self._received).to_bytes(12), sealed, None)
        except InvalidTag:
            return None
