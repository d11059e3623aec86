#!/bin/bash
# Trains on a Spot Cloud TPU slice, and makes the slice again whenever it is preempted.
#   TPU=my-run ZONE=us-west4-a TYPE=v5litepod-16 scripts/launch/tpu_vm.sh \
#     --config=reformer_enwik8.gin --data=gs://bucket/enwik8 --output_dir=gs://bucket/run
# It installs this checkout's last commit, so commit your configs first.
set -euo pipefail

: "${TPU:?Set TPU to a name for the slice.}" "${ZONE:?Set ZONE, such as us-west4-a.}"
: "${TYPE:=v5litepod-16}" "${RUNTIME:=v2-alpha-tpuv5-lite}" "${MAX_FAILURES:=3}" "${PAUSE:=60}"
if [[ "$*" != *--output_dir[=\ ]gs://* ]]; then
  echo "A slice's disks go with it. Pass --output_dir=gs://BUCKET/RUN." >&2
  exit 2
fi

tpu() { gcloud compute tpus tpu-vm "$@" --zone="$ZONE" --quiet; }
on_all() { tpu ssh "$TPU" --worker=all --command="$1"; }
state() { tpu describe "$TPU" --format='value(state)' 2>/dev/null || true; }

archive=$(mktemp)
trap 'rm -f "$archive"' EXIT
git -C "$(dirname "$0")/../.." archive HEAD >"$archive"

create() {
  [[ -z $(state) ]] || tpu delete "$TPU"
  tpu create "$TPU" --accelerator-type="$TYPE" --version="$RUNTIME" --spot
}

install() {
  tpu scp "$archive" "$TPU:ginrail.tar" --worker=all &&
    on_all 'mkdir -p ginrail && tar -xf ginrail.tar -C ginrail && pip install --quiet uv &&
      python3 -m uv venv --seed --allow-existing --python 3.12 ginrail/.venv &&
      GINRAIL_EXTRAS=tpu ginrail/scripts/run true'
}

# gcloud doesn't pass on the workers' exit status, so each leaves it in a file.
run() {
  on_all 'pkill -KILL -x train; rm -f ginrail/status' || true
  on_all "cd ginrail && GINRAIL_EXTRAS=tpu scripts/run train ${*@Q}; echo \$? >status" >&2 || true
}

failures=0
while true; do
  status=lost
  if { [[ $(state) == READY ]] || create; } && install; then
    run "$@"
    status=$(tpu ssh "$TPU" --worker=0 --command='cat ginrail/status') || status=lost
  fi
  case $status in
    0 | 2 | 3) break ;; # done, a mistake, or diverged: another try would end the same way
    75) failures=0 ;;
    *) [[ $(state) =~ PREEMPTED|TERMINATED ]] || failures=$((failures + 1)) ;;
  esac
  if ((failures >= MAX_FAILURES)); then
    status=1
    break
  fi
  echo "The run ended with status $status. Starting it again in $PAUSE s." >&2
  sleep "$PAUSE"
done
echo "The slice bills until: gcloud compute tpus tpu-vm delete $TPU --zone=$ZONE" >&2
exit "$status"
