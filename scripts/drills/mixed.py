"""Faults of every kind, in a seeded order, to runs on a disk and in a bucket, and to GRPO."""

import contextlib
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from drills.bucket import Bucket
from drills.processes import PACED, REWARDED, losses, saved_bytes, train, trainer, write_prompts

ODD_NAMES = ["lr[0.01]", "thesis [old]", "a*b?", "back\\slash", "50%#1", os.fsdecode(b"caf\xe9")]
SIGNALS = ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU"]
FOREIGN = {name: name.encode() for name in ("notes.txt", "sample.txt", "checkpoints/3.backup")}


def run(scratch: Path, rng: random.Random, short: bool) -> Iterator[str]:
    # In namespaces of its own, for a small disk and for no route out.
    script = 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && exec "$@"'
    command = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    command += ["sh", "-c", script, "sh"]
    command += [sys.executable, "-m", __name__, str(scratch), str(rng.random()), str(int(short))]
    found = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    yield from found.splitlines()


class Victim:
    """One run, started again and again. A subclass says where it lies."""

    def __init__(self, scratch: Path, seed: str) -> None:
        self.scratch, self.rng, self.done = scratch, random.Random(seed), Counter[str]()
        self.flags = [PACED, f"--data={scratch / 'text.txt'}"]
        self.progress = scratch / f"{type(self).__name__}.progress"
        self.passing = [self.dead_pipe, self.deleted_logs, self.reader]
        self.ending = [self.kill, *[self.stop] * 2]
        self.folder, self.env = "", dict[str, str]()
        self.reads = 0

    def suffer(self, count: int) -> None:
        passing, ending, self.signals = map(self.deck, (self.passing, self.ending, SIGNALS))
        while self.done.total() < count:
            self.start()
            for fault in [next(passing), next(passing), next(ending)]:
                time.sleep(self.rng.uniform(0, 0.4))
                self.done[fault() or fault.__name__.replace("_", " ")] += 1

    def deck(self, items: list) -> Iterator:
        """Every kind comes once before any comes again."""
        while True:
            yield from self.rng.sample(items, len(items))

    def start(self) -> None:
        self.progress.write_bytes(b"")
        (self.pipe, writing), self.said, newest = os.pipe(), b"", self.newest()
        env = self.env | {"PROGRESS": self.progress}
        self.process = train(self.folder, *self.flags, *trainer(steps=10**6), env=env, pipe=writing)
        os.close(writing)
        os.set_blocking(self.pipe, False)
        self.wait_for(newest + 5)
        said = self.said.decode(errors="replace")
        # A stalled request may have committed a newer one since.
        resumed = max(map(int, re.findall(r"Resuming from step (\d+)", said)), default=0)
        assert resumed >= newest, f"It passed over step {newest}:\n{said}"
        assert "damaged" not in said, said

    def wait_for(self, step: int) -> None:
        def is_there() -> bool:
            with contextlib.suppress(OSError):
                self.said += os.read(self.pipe, 2**16)
            assert self.process.popen.poll() is None, self.said.decode(errors="replace")
            return self.step() >= step

        self.process.wait_until(is_there)

    def step(self) -> int:
        return self.progress.stat().st_size

    def dead_pipe(self) -> None:
        self.close_pipe()
        self.wait_for(self.step() + 2)

    def close_pipe(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self.pipe)
        self.pipe = -1

    def deleted_logs(self) -> None:
        self.delete_logs()
        self.wait_for(self.step() + 4)

    def reader(self) -> None:
        import jax

        from ginrail.parallel.layouts import Replicated
        from ginrail.runs.folder import RunFolder
        from ginrail.runs.stored import StoredRun

        self.wait_for(13)  # By then an evaluation has been saved.
        layout, last = Replicated(jax.devices()), self.step() + 9
        while self.step() < last:
            self.wait_for(0)
            StoredRun.open(RunFolder(self.folder), layout, ["latest", "best"][self.reads % 2])
            self.reads += 1

    def kill(self) -> str:
        self.end(signal.SIGKILL, -9)
        return "SIGKILL"

    def stop(self) -> str:
        name, reached = next(self.signals), self.step()
        self.end(getattr(signal, name), 75)
        assert self.newest() >= reached, f"{name} saved nothing."
        return name

    def end(self, number: int, status: int) -> None:
        self.process.popen.send_signal(number)
        self.process.ends(status)
        self.close_pipe()

    def unbroken(self) -> "Victim":
        """The same run, for no fault to reach."""
        other, name = Victim(self.scratch, ""), f"unbroken {type(self).__name__}"
        other.flags, other.folder = self.flags, str(self.scratch / name)
        other.progress = self.scratch / f"{name}.progress"
        return other

    def finish(self, steps: int) -> None:
        flags = [*self.flags, *trainer(steps=steps, checkpoint_every=steps), "--nojson"]
        self.progress.write_bytes(b"")
        process = train(self.folder, *flags, env=self.env | {"PROGRESS": self.progress})
        # A run may have hundreds of steps to catch up, so the deadline is for each stretch of them.
        for step in range(0, steps, 20):
            process.wait_until(lambda step=step: self.step() >= step)
        process.ends(0)


class OnDisk(Victim):
    def __init__(self, scratch: Path, seed: str) -> None:
        super().__init__(scratch, seed)
        self.disk, self.names = scratch / type(self).__name__, self.deck(ODD_NAMES)
        self.disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", self.disk], check=True)
        self.ending.append(self.full_disk)
        self.folder = str(self.disk / "run")
        Path(self.folder).mkdir()

    def start(self) -> None:
        self.folder = str(Path(self.folder).rename(self.disk / next(self.names)))
        self.done["odd name"] += 1
        super().start()

    def put(self, name: str, content: bytes) -> None:
        Path(self.folder, name).write_bytes(content)

    def newest(self) -> int:
        names = [path.name for path in Path(self.folder).glob("checkpoints/*")]
        return max(map(int, filter(str.isdecimal, names)), default=0)

    def delete_logs(self) -> None:
        Path(self.folder, "metrics.jsonl").unlink()
        shutil.rmtree(Path(self.folder, "tensorboard"), ignore_errors=True)

    def full_disk(self) -> None:
        # Pruning frees room, so this goes on until a save has failed.
        with (self.disk / "filler").open("wb", buffering=0) as filler:
            while self.process.popen.poll() is None:
                with contextlib.suppress(OSError):
                    self.said += os.read(self.pipe, 2**16)
                with contextlib.suppress(OSError):
                    filler.write(bytes(2**25))
                time.sleep(0.01)
        self.end(0, 1)
        (self.disk / "filler").unlink()

    def copy(self) -> Path:
        return Path(shutil.copytree(self.folder, f"{self.disk} copy"))


class Rewarded(OnDisk):
    def __init__(self, scratch: Path, seed: str) -> None:
        super().__init__(scratch, seed)
        self.flags = [REWARDED, f"--data={write_prompts(scratch)}"]


class InBucket(Victim):
    def __init__(self, scratch: Path, seed: str, bucket: Bucket) -> None:
        super().__init__(scratch, seed)
        self.bucket, self.env, self.folder = bucket, bucket.env, "gs://bucket/a run"
        self.passing += [self.burst_of_503s, self.stall]

    def burst_of_503s(self) -> None:
        self.bucket.fail_for(seconds := self.rng.uniform(0.5, 3))
        time.sleep(seconds * self.rng.random())

    def stall(self) -> None:
        self.bucket.fail_for(self.rng.uniform(0.5, 3), None)

    def put(self, name: str, content: bytes) -> None:
        self.bucket.put(f"a run/{name}", content)

    def newest(self) -> int:
        steps = re.findall(r"checkpoints/(\d+)/commit_success", " ".join(self.bucket.names()))
        return max(map(int, steps), default=0)

    def delete_logs(self) -> None:
        for name in self.bucket.names():
            if name.startswith(("a run/metrics.jsonl", "a run/tensorboard/")):
                self.bucket.delete(name)

    def copy(self) -> Path:
        for name in self.bucket.names():
            (file := self.scratch / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(self.bucket.get(name))
        return self.scratch / "a run"


def main(scratch: Path, seed: str, short: bool) -> None:
    (scratch / "text.txt").write_text(" ".join(map(str, range(3000))))
    os.environ |= (bucket := Bucket()).env
    victims = [Rewarded(scratch, f"{seed} GRPO"), InBucket(scratch, f"{seed} bucket", bucket)]
    victims += [] if short else [OnDisk(scratch, f"{seed} disk")]

    def suffer(victim: Victim, count: int) -> tuple[int, Path]:
        victim.suffer(1)
        for name, content in FOREIGN.items():
            victim.put(name, content)
        victim.suffer(count)
        steps, unbroken = victim.newest() + 10, victim.unbroken()
        victim.finish(steps)
        unbroken.finish(steps)
        return steps, Path(unbroken.folder)

    with ThreadPoolExecutor() as pool:
        ends = list(pool.map(suffer, victims, [12, 8] if short else [60, 80, 120]))

    for victim, (steps, expected) in zip(victims, ends, strict=True):
        found = victim.copy()
        assert saved_bytes(found, steps) == saved_bytes(expected, steps), "The weights differ."
        for split in ("train", "eval"):
            assert losses(found, split) == losses(expected, split), f"The {split} losses differ."
        assert {name: (found / name).read_bytes() for name in FOREIGN} == FOREIGN
        kinds = ", ".join(f"{count} {name}" for name, count in sorted(victim.done.items()))
        print(
            f"{type(victim).__name__}: {victim.done.total()} faults ({kinds}) and {victim.reads} "
            f"reads; each start took the newest checkpoint, and all {steps} steps are equal"
        )


if __name__ == "__main__":
    from absl import logging

    logging.set_verbosity(logging.FATAL)
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3] == "1")
