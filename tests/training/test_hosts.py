import jax
import pytest

from ginrail import UsageError
from ginrail.training import hosts


@pytest.fixture
def calls(monkeypatch):
    made = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: made.append(options))
    monkeypatch.setattr(hosts.os, "environ", {})
    monkeypatch.setattr(hosts, "has_tpu_chips", lambda: False)
    monkeypatch.setattr(hosts.importlib.util, "find_spec", lambda name: True)
    return made


@pytest.mark.parametrize(
    ("environment", "methods"),
    [
        ({}, []),
        ({"SLURM_JOB_ID": "1", "SLURM_NTASKS": "4"}, []),
        ({"KUBERNETES_SERVICE_HOST": "cluster"}, []),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, []),
        ({"SLURM_STEP_NODELIST": "node", "SLURM_NTASKS": "4"}, ["slurm"]),
        ({"KUBERNETES_SERVICE_HOST": "cluster", "JOB_COMPLETION_INDEX": "0"}, ["k8s"]),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, [None]),
    ],
)
def test_detection_runs_only_where_a_cluster_shows(calls, environment, methods):
    hosts.os.environ.update(environment)
    hosts.join()
    assert [call["cluster_detection_method"] for call in calls] == methods


def test_joining_by_hand_detects_nothing_and_stays_on_loopback(calls):
    hosts.join("127.0.0.1:1234", 2, 1)
    assert calls[0]["cluster_detection_method"] == "deactivate"
    assert calls[0]["coordinator_bind_address"] == "127.0.0.1:1234"


@pytest.mark.parametrize(
    ("flags", "message"),
    [(("a:1", 2, None), "Give all of"), (("a", 2, 1), "HOST:PORT"), (("a:1", 2, 2), "from 0 to 1")],
)
def test_wrong_flags_are_explained(calls, flags, message):
    with pytest.raises(UsageError, match=message):
        hosts.join(*flags)
