"""Makes a task's sandbox.

Its preparer does so, or a standby does so ahead of time.
"""

import contextlib
import os
from collections.abc import Callable

import msgspec

from phalanx_agent.supervisor import mounts, records
from phalanx_agent.supervisor.accounts import Account
from phalanx_agent.supervisor.holding import StopError
from phalanx_agent.supervisor.sandbox import container, scratch
from phalanx_proto.protocol import Cause, Launch


class Sandbox(msgspec.Struct):
    # These are the task's mount namespace and, if it has an image, the container's and the image's lock.
    descriptors: list[int] = []
    digest: str = ""
    env: dict[str, str] = {}
    remark: str = ""

    @property
    def for_ranks(self) -> int | None:
        return self.descriptors[:2][-1] if self.descriptors else None


def make(
    task: records.Task,
    launch: Launch,
    account: Account | None,
    on_pull: Callable[[], None],
    *,
    wants_namespace: bool,
) -> Sandbox:
    """Move this process into a new sandbox, but not into its container. Raises StopError."""
    if task.scratch.size_bytes:
        try:
            mounts.unshare()
            scratch.mount(task.scratch, account, launch.memory_bytes)
        except OSError as error:
            raise StopError(
                Cause.LAUNCH_REFUSED, f"{task.node} could not make its scratch space: {error.strerror}"
            ) from None
    if launch.container:
        made = container.make(launch.container, task, launch, account, on_pull)
        descriptors = [mounts.own_namespace(), made.namespace, made.image.lock]
        return Sandbox(descriptors, made.image.digest, made.env, made.image.remark)
    if task.scratch.size_bytes:
        return Sandbox([mounts.own_namespace()])
    if wants_namespace and os.geteuid() == 0:
        with contextlib.suppress(OSError):
            mounts.unshare()
            return Sandbox([mounts.own_namespace()])
    return Sandbox()
