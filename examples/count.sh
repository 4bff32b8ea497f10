#!/bin/sh
# A job of one rank that speaks docs/job-protocol.md by itself. It counts, saves when asked, and resumes.
#
#     phalanx run -- examples/count.sh [STEPS] [SECONDS_PER_STEP]
set -eu

steps=${1:-100}
step_s=${2:-0.1}
state=${PHALANX_CHECKPOINT_DIR:-phalanx-checkpoints}/count

# Opened for reading as well, so that the open cannot block. Outside Phalanx, reports go nowhere.
exec 3<>"${PHALANX_REPORTS:-/dev/null}"
report() { printf '%s\n' "$*" >&3; }

read_notices() {
    while read -r key value; do
        case $key in
            save) request=$value ;;
            stop) stop=$value ;;
        esac
    done <"${PHALANX_NOTICES:-/dev/null}"
}

save() {
    report saving "$step"
    began=$(date +%s)
    mkdir -p "${state%/*}"
    echo "$step" >"$state.new"
    sync "$state.new"
    mv "$state.new" "$state" # One rename, so that a crash leaves either the old state or the new.
    report saved "$step" "request=$request" "path=$state"
    report unblocked "$step" "blocked_s=$(($(date +%s) - began))"
    answered=$request
}

step=0 request=0 answered=0 stop=0
if [ -f "$state" ]; then read -r step <"$state"; fi
report resumed "$step"
report listening
echo "starting at step $step"

while [ "$step" -lt "$steps" ]; do
    sleep "$step_s"
    step=$((step + 1))
    report step "$step"
    read_notices
    if [ "$request" -gt "$answered" ] || [ "$stop" = 1 ] || [ $((step % 20)) = 0 ]; then save; fi
    if [ "$stop" = 1 ]; then exit 0; fi
done

echo "counted to $step"
report finished
