import pytest


@pytest.fixture(autouse=True, scope="session")
def private_and_offline(tmp_path_factory):
    """No test reads the user's cache, reaches a W&B server or downloads a model."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KSSE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield
