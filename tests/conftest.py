import os

import pytest
from command import shotsmith  # noqa: F401

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
os.environ["LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"] = "True"


@pytest.fixture(autouse=True)
def private_caches(tmp_path, monkeypatch):
    import dspy

    monkeypatch.setenv("SHOTSMITH_CACHE_DIR", str(tmp_path / "default-cache"))
    dspy.configure_cache(enable_disk_cache=False, enable_memory_cache=True)
