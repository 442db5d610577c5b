import pytest

from ksse.cli.main import main


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Overrides for 3 epochs of 4 steps on the embedded digits, with random depth to seed."""
    return [
        f"cache_dir={tmp_path_factory.mktemp('cache')}",
        "data.train_per_class=12",
        "data.test_per_class=3",
        "backbone.name=test_resnet",
        "+backbone.model_kwargs.drop_path_rate=0.2",
        "projector.widths=[16,8]",
        "training.epochs=3",
        "training.warmup_epochs=1",
        "training.batch_size=24",
        "monitor.knn_every=2",
        "probe.views=3",
        "compute.accelerator=cpu",
    ]


@pytest.fixture(scope="session")
def pretrained(tiny, tmp_path_factory):
    """The directory of an uninterrupted run."""
    path = tmp_path_factory.mktemp("pretrained") / "run"
    assert main(["pretrain", *tiny, f"hydra.run.dir={path}"]) == 0
    return path
