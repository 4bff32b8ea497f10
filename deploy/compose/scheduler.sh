#!/bin/sh
# Sets the cluster up on the first start. The agents see only /etc/phalanx, and so neither the administrator's
# token nor the authority's key.
set -eu
state="$PHALANX_HOME/scheduler"
[ -e "$state/server.pem" ] || phalanx init --address scheduler:7070
install -m 644 "$state/client.json" /etc/phalanx/client.json
install -m 600 "$state/node.token" /etc/phalanx/node.token
exec phalanx scheduler "$@"
