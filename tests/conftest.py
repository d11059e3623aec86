import functools
import os
import shutil
import tempfile

import pytest

# Before JAX is imported, and inherited by the processes that tests start.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
os.environ["NO_GCE_CHECK"] = "true"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"


def pytest_configure(config):
    for name in ("JAX_COMPILATION_CACHE_DIR", "GINRAIL_CACHE"):
        if name not in os.environ:
            os.environ[name] = tempfile.mkdtemp()
            config.add_cleanup(functools.partial(shutil.rmtree, os.environ[name], True))


@pytest.fixture(autouse=True)
def _clean_gin():
    import gin

    gin.clear_config()


@pytest.fixture(autouse=True)
def devices(monkeypatch):
    """Trainers see one device, until a test calls devices(n)."""
    import jax

    every = jax.devices()

    def use(count):
        if count > len(every):
            pytest.skip(f"needs {count} devices")
        monkeypatch.setattr(jax, "devices", lambda *_: every[:count])

    use(1)
    return use
