import asyncio
import gc
import os
import signal
from importlib.util import find_spec

import pytest
from command import shotsmith  # noqa: F401

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
os.environ["LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"] = "True"
asyncio.set_event_loop(None)  # or LiteLLM's logger starts a loop in the main thread, and never closes it
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore Ctrl-C
gc.set_threshold(50_000, 20)  # with torch and LiteLLM loaded, each full collection takes about a second


@pytest.fixture(autouse=True)
def private_caches(tmp_path, monkeypatch):
    import dspy

    monkeypatch.setenv("SHOTSMITH_CACHE_DIR", str(tmp_path / "default-cache"))
    dspy.configure_cache(enable_disk_cache=False, enable_memory_cache=True)
    dspy.clients.base_lm.GLOBAL_HISTORY.clear()


@pytest.fixture(autouse=bool(find_spec("httpcore")))
def litellm_sockets_closed(monkeypatch):
    """LiteLLM's clients belong to no LM, and threads that race to make one drop theirs open. Pools reopen at need."""
    from httpcore import ConnectionPool

    pools, send = set(), ConnectionPool.handle_request
    monkeypatch.setattr(ConnectionPool, "handle_request", lambda pool, request: pools.add(pool) or send(pool, request))
    yield
    for pool in pools.copy():
        pool.close()
