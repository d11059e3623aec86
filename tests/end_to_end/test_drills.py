import random

import pytest

from drills import damage, failures, kills, topology
from drills.processes import FAULTY, free_port, train

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("drill", [failures, topology, kills, damage], ids=lambda d: d.__name__)
def test_the_short_form_of_a_drill_passes(drill, tmp_path):
    findings = list(drill.run(tmp_path, random.Random(0), short=True))
    print(*findings, sep="\n")
    assert findings


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--gin.Trainer.seed={}", "differ in their config"), ("--output_dir={}", "Not all hosts see")],
)
def test_hosts_that_disagree_all_exit_2(tmp_path, flag, message):
    joining = [FAULTY, f"--coordinator=127.0.0.1:{free_port()}", "--num_processes=2"]
    hosts = [
        train("run", *joining, f"--process_id={i}", flag.format(i), cwd=tmp_path) for i in (0, 1)
    ]
    for host in hosts:
        assert message in host.ends(2).stderr
