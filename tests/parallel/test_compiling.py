"""The options that XLA is given, and the cache of its programs."""

import os
import types
import warnings

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from ginrail.data.loading.batches import Batch
from ginrail.layers import Dense
from ginrail.parallel import compilation_cache, compiler_options, hosts
from ginrail.parallel.layouts import OnMesh
from ginrail.parallel.mesh import MeshShape
from support.steps import steps_of
from support.toys import toy_trainer

HIDING = "xla_gpu_enable_latency_hiding_scheduler"
BUFFERING = "xla_gpu_enable_while_loop_double_buffering"


@pytest.fixture
def as_on_gpus(monkeypatch, devices):
    """A CPU's compiler knows the GPU's options, and refuses the TPU's."""
    devices(2)
    known = compiler_options._DEFAULTS
    monkeypatch.setitem(known, "cpu", known["gpu"] | known["tpu"])
    return lambda: OnMesh(jax.devices(), MeshShape(1, 2), True).compiler_options


def test_only_options_that_the_compiler_takes_are_given(as_on_gpus):
    options = as_on_gpus()
    assert options[HIDING] and options[BUFFERING] and not any("tpu" in name for name in options)
    assert any("pipeline" in name for name in options)


@pytest.mark.parametrize("variable", ["XLA_FLAGS", "LIBTPU_INIT_ARGS"])
def test_the_user_s_flags_win(as_on_gpus, monkeypatch, variable):
    monkeypatch.setenv(variable, f"{os.environ.get(variable, '')} --{HIDING}=false")
    assert as_on_gpus().keys() & {HIDING, BUFFERING} == {BUFFERING}


def test_a_sharded_step_is_compiled_with_them(as_on_gpus, monkeypatch):
    expected, seen, jit = as_on_gpus(), [], jax.jit
    monkeypatch.setattr(
        jax, "jit", lambda f, **named: seen.append(named.get("compiler_options")) or jit(f, **named)
    )
    batch = Batch((np.zeros((2, 4), np.float32),), np.zeros(2, np.int32), np.ones(2, np.float32))
    data = toy_trainer("unused").data
    steps_of(Dense(3), batch, data, sharded=True)
    assert seen.count(expected) == 3  # The update, evaluation, and the scoring of benchmarks.


@pytest.fixture
def settings(monkeypatch, tmp_path):
    """JAX's, as in a new process with no variable set."""
    usual = {
        "jax_compilation_cache_dir": None,
        "jax_enable_compilation_cache": True,
        "jax_compilation_cache_max_size": -1,
        "jax_persistent_cache_min_compile_time_secs": 1.0,
        "jax_persistent_cache_enable_xla_caches": "xla_gpu_per_fusion_autotune_cache_dir",
    }
    before = {name: jax.config.values[name] for name in usual}
    monkeypatch.setenv("GINRAIL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)
    for name, value in usual.items():
        monkeypatch.delenv(name.upper(), raising=False)
        jax.config.update(name, value)
    yield jax.config
    for name, value in before.items():
        jax.config.update(name, value)
    reset_cache()


def test_a_trainer_in_python_caches_its_programs(settings, tmp_path):
    with toy_trainer(tmp_path / "run", model=Dense(3), batch_size=7).open():
        assert list((tmp_path / "cache/programs").glob("jit_initialize-*-cache"))


def test_the_user_s_cache_settings_stand(settings, tmp_path):
    settings.update("jax_enable_compilation_cache", False)
    compilation_cache.turn_on()
    assert settings.jax_compilation_cache_dir is None
    settings.update("jax_enable_compilation_cache", True)
    settings.update("jax_compilation_cache_dir", str(tmp_path / "mine"))
    settings.update("jax_persistent_cache_min_compile_time_secs", 5)
    before = dict(settings.values)
    compilation_cache.turn_on()
    assert dict(settings.values) == before and not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("backend", "cache", "is_used"),
    [
        ("gpu", "/home/me/cache", False),
        ("gpu", None, False),
        ("gpu", "gs://bucket/cache", True),
        ("cpu", "gs://bucket/cache", False),
        ("tpu", "/home/me/cache", True),
    ],
)
def test_hosts_use_a_compilation_cache_only_if_none_can_wait_on_another(
    settings, monkeypatch, backend, cache, is_used
):
    settings.update("jax_compilation_cache_dir", cache)
    joined = types.SimpleNamespace(initialize=lambda **_: None, is_initialized=lambda: True)
    monkeypatch.setattr(jax, "distributed", joined)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(hosts, "_gather", lambda value: [value])
    hosts.join("127.0.0.1:1234", 2, 1)
    assert settings.jax_enable_compilation_cache == is_used


def test_xla_is_given_no_folder_in_a_bucket(settings):
    settings.update("jax_compilation_cache_dir", "gs://bucket/cache")
    compilation_cache.turn_on()
    assert settings.jax_persistent_cache_enable_xla_caches == "none"


def test_only_jax_s_own_files_of_a_damaged_program_are_removed(settings, tmp_path):
    settings.update("jax_compilation_cache_dir", str(tmp_path))
    kept = ["jit_f-notes.txt", "jit_g-1a-cache"]
    for name in [*kept, "jit_f-1a-cache", "jit_f-1a-atime"]:
        (tmp_path / name).touch()
    compilation_cache.turn_on()
    warnings.showwarning("Error reading persistent compilation cache entry for 'jit_f': cut short")
    assert sorted(file.name for file in tmp_path.iterdir()) == kept
