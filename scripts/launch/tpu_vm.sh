#!/bin/bash
# Queues for a Spot Cloud TPU slice, trains on it, and queues again whenever it is preempted.
#   TPU=my-run ZONE=us-west4-a TYPE=v5litepod-16 scripts/launch/tpu_vm.sh \
#     --config=reformer_enwik8.gin --data=gs://bucket/enwik8 --output_dir=gs://bucket/run
# With `sweep` as its first argument, it runs `ginrail sweep`, with each trial on the whole slice.
# It installs this checkout's last commit, so commit your configs first.
# The workers get GINRAIL_EXTRAS, your Hugging Face and W&B variables, XLA_FLAGS and
# LIBTPU_INIT_ARGS, and any others that you list, as in PASS_ON='MY_KEY JAX_COMPILATION_CACHE_DIR'.
set -euo pipefail

: "${TPU:?Set TPU to a name for the slice.}" "${ZONE:?Set ZONE, such as us-west4-a.}"
: "${TYPE:=v5litepod-16}" "${MAX_FAILURES:=3}" "${PAUSE:=60}"
case $TYPE in
  v6e-*) : "${RUNTIME:=v2-alpha-tpuv6e}" ;;
  v5p-*) : "${RUNTIME:=v2-alpha-tpuv5}" ;;
  v5litepod-*) : "${RUNTIME:=v2-alpha-tpuv5-lite}" ;;
  v[234]-*) : "${RUNTIME:=tpu-ubuntu2204-base}" ;;
esac
if [[ -z ${RUNTIME:-} ]]; then
  echo "The software version for $TYPE isn't known here. Set RUNTIME to it." >&2
  exit 2
fi
if [[ "$*" != *--output_dir[=\ ]gs://* ]]; then
  echo "A slice's disks go with it. Pass --output_dir=gs://BUCKET/RUN." >&2
  exit 2
fi
program=train
if [[ $1 == sweep ]]; then program=ginrail; fi

tpu() { gcloud compute tpus tpu-vm "$@" --zone="$ZONE" --quiet; }
queue() { gcloud compute tpus queued-resources "$@" --zone="$ZONE" --quiet; }
on_all() { tpu ssh "$TPU" --worker=all --command="$1"; }
state() { tpu describe "$TPU" --format='value(state)' 2>/dev/null || true; }
request() { queue describe "$TPU" --format="value(state.$1)" 2>/dev/null || true; }
is_preempted() { [[ $(state) =~ PREEMPTED|TERMINATED ]]; }

# Secrets travel in a file that only you can read, since a command shows in logs and process lists.
settings() (
  set +x
  saved=${HF_TOKEN_PATH:-${HF_HOME:-${XDG_CACHE_HOME:-${HOME:-}/.cache}/huggingface}/token}
  if [[ -z ${HF_TOKEN:-} && -r $saved ]]; then HF_TOKEN=$(<"$saved"); fi
  if [[ ${GINRAIL_EXTRAS:-} == *wandb* && -z ${WANDB_API_KEY:-} && -r ~/.netrc ]]; then # from `wandb login`
    WANDB_API_KEY=$(awk '$1 == "machine" { host = $2 } host == "api.wandb.ai" && $1 == "password" { print $2 }' ~/.netrc)
  fi
  GINRAIL_EXTRAS=tpu${GINRAIL_EXTRAS:+,$GINRAIL_EXTRAS}
  for name in GINRAIL_EXTRAS GINRAIL_VERBOSE HF_TOKEN HF_ENDPOINT "${!WANDB_@}" XLA_FLAGS LIBTPU_INIT_ARGS ${PASS_ON:-}; do
    # The folders of this machine mean nothing there.
    if [[ -v $name && $name != WANDB*_DIR ]]; then printf 'export %s=%q\n' "$name" "${!name}"; fi
  done
)

archive=$(mktemp) environment=$(mktemp)
# Also after Ctrl-C, since a request that is left in the queue starts to bill once it is granted.
finish() {
  rm -f "$archive" "$environment"
  echo "The slice bills until: gcloud compute tpus queued-resources delete $TPU --zone=$ZONE --force" >&2
}
git -C "$(dirname "$0")/../.." archive HEAD >"$archive"
trap finish EXIT
settings >"$environment"

# Waits for capacity for as long as it takes. It fails only if the request itself does.
acquire() {
  until [[ $(state) == READY ]]; do
    case $(request state) in
      '')
        if is_preempted; then tpu delete "$TPU" || return; fi
        queue create "$TPU" --node-id="$TPU" --accelerator-type="$TYPE" \
          --runtime-version="$RUNTIME" --spot || return
        ;;
      FAILED)
        local code
        code=$(request failedData.error.code)
        echo "The request failed: $(request failedData.error.message)" >&2
        queue delete "$TPU" && [[ $code == 8 ]] || return # 8 is RESOURCE_EXHAUSTED.
        ;;
      SUSPENDED) queue delete "$TPU" || return ;; # It is never granted again.
      ACTIVE) if is_preempted; then queue delete "$TPU" --force || return; fi ;;
      *) echo "Waiting for a $TYPE in $ZONE." >&2 ;;
    esac
    sleep "$PAUSE"
  done
}

install() {
  tpu scp "$archive" "$TPU:ginrail.tar" --worker=all &&
    tpu scp "$environment" "$TPU:ginrail.env" --worker=all &&
    on_all 'chmod 600 ginrail.env && mkdir -p ginrail && tar -xf ginrail.tar -C ginrail &&
      pip install --quiet uv &&
      python3 -m uv venv --seed --allow-existing --python 3.12 ginrail/.venv &&
      . ./ginrail.env && ginrail/scripts/run true'
}

# A trainer outlives a dropped connection, and holds the chips. Its lock shows that `pid` is still its.
clear_workers() {
  on_all 'cd ginrail && { flock -n lock true || kill -KILL "$(cat pid)"; flock -w 120 lock rm -f status; }'
}

# gcloud doesn't pass on the workers' exit status, so each leaves it in a file.
run() {
  on_all ". ./ginrail.env && cd ginrail && exec 9>lock && flock 9 && {
    scripts/run $program ${*@Q} & echo \$! >pid; wait \$!; echo \$? >status; }" >&2 || true
}

failures=0
while true; do
  status=lost
  if ! acquire; then
    status=refused
  elif install && clear_workers; then
    run "$@"
    status=$(tpu ssh "$TPU" --worker=0 --command='cat ginrail/status') || status=lost
  fi
  case $status in
    0 | 2 | 3) break ;; # done, a mistake, or diverged: another try would end the same way
    75) failures=0 ;;
    refused) failures=$((failures + 1)) ;;
    *) [[ $(state) != READY ]] || failures=$((failures + 1)) ;; # A preemption is no failure.
  esac
  if ((failures >= MAX_FAILURES)); then
    status=1
    break
  fi
  echo "The run ended with status $status. Starting it again in $PAUSE s." >&2
  sleep "$PAUSE"
done
exit "$status"
