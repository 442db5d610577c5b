import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, TensorDataset

from ksse import InputError, KSSEClassifier
from ksse.estimators.linear.adamw import AdamWRecipe
from ksse.modules.head import ClassifierModule, LightningRecipe
from tests.estimators.samples import blobs


def test_lightning_takes_the_same_steps_as_the_plain_loop():
    plain, lightning = (
        KSSEClassifier(protocol="paper", recipe=kind(epochs=3, batch_size=32)).fit(*blobs(30))
        for kind in (AdamWRecipe, LightningRecipe)
    )
    assert plain.head_.parameters.abs().max() > 5e-3
    assert torch.equal(lightning.head_.parameters, plain.head_.parameters)


def loader(X, y, batch_size):
    return DataLoader(TensorDataset(torch.tensor(X), torch.tensor(y)), batch_size=batch_size)


@pytest.fixture
def trainer(tmp_path):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(default_root_dir=tmp_path, devices=1, max_epochs=5, **quiet)


@pytest.mark.parametrize("validation", [(), blobs(20, seed=2, spread=0.1)])
def test_batches_change_nothing_and_a_checkpoint_keeps_the_fit(trainer, validation, tmp_path):
    train, (X, y) = blobs(30), blobs(10, seed=1)
    direct, module = KSSEClassifier().fit(*train, *validation), ClassifierModule(KSSEClassifier())
    trainer.fit(module, loader(*train, 16), loader(*validation, 16) if validation else None)
    assert trainer.current_epoch == 1
    [scores] = trainer.test(module, loader(X, y, 10), verbose=False)
    np.testing.assert_allclose(scores["top1"], 100 * direct.score(X, y), rtol=1e-6)
    trainer.save_checkpoint(tmp_path / "head.ckpt")
    restored = ClassifierModule.load_from_checkpoint(tmp_path / "head.ckpt", weights_only=True)
    [found] = trainer.predict(restored, loader(X, y, len(y)))
    np.testing.assert_array_equal(found, direct.predict_proba(X))


def test_only_an_inductive_classifier_predicts_batch_by_batch(trainer):
    train, (X, y) = blobs(30), blobs(10, seed=1)
    inductive = KSSEClassifier("inductive").fit(*train)
    found = trainer.predict(ClassifierModule(inductive), loader(X, y, 10))
    np.testing.assert_allclose(torch.cat(found), inductive.predict_proba(X), atol=1e-12)
    with pytest.raises(InputError, match="one batch"):
        trainer.predict(ClassifierModule(KSSEClassifier().fit(*train)), loader(X, y, 10))


def test_a_fit_is_the_same_under_autocast_and_inference_mode():
    train, (X, _) = blobs(30), blobs(10, seed=1)
    for protocol in "default", "paper":
        expected = KSSEClassifier(protocol=protocol).fit(*train).predict_proba(X)
        with torch.inference_mode(), torch.autocast("cpu"):
            found = KSSEClassifier(protocol=protocol).fit(*train).predict_proba(X)
        np.testing.assert_array_equal(found, expected)
