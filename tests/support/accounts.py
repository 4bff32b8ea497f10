"""Running a program as another account.

Popen's own `user` and `extra_groups` make it fork, and gRPC's threads then start again in the child and may
abort it. So the change is made by a program that is already running.
"""

import pwd


def as_nobody():
    nobody = pwd.getpwnam("nobody")
    return ["setpriv", f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}", "--clear-groups"]


def with_groups(*groups):
    return ["setpriv", f"--groups={','.join(map(str, groups))}"]
