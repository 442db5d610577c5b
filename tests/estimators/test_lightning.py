import numpy as np
import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, TensorDataset

from ksse import KSSEClassifier
from ksse.estimators.adamw import AdamWRecipe
from ksse.modules.head import ClassifierModule, LightningRecipe
from tests.estimators.samples import blobs


def test_lightning_takes_the_same_steps_as_the_plain_loop():
    plain, lightning = (
        KSSEClassifier(protocol="paper", recipe=kind(epochs=3, batch_size=32)).fit(*blobs(30))
        for kind in (AdamWRecipe, LightningRecipe)
    )
    assert plain.head_.parameters.abs().max() > 5e-3
    assert torch.equal(lightning.head_.parameters, plain.head_.parameters)


def test_a_wrapped_classifier_predicts_tests_and_survives_a_checkpoint(tmp_path):
    model, (X, y) = KSSEClassifier().fit(*blobs(30)), blobs(10, seed=1)
    loader = DataLoader(TensorDataset(torch.tensor(X), torch.tensor(y)), batch_size=len(y))
    trainer = Trainer(logger=False, enable_progress_bar=False, default_root_dir=tmp_path, devices=1)
    [scores] = trainer.test(ClassifierModule(model), loader, verbose=False)
    np.testing.assert_allclose(scores["top1"], 100 * model.score(X, y), rtol=1e-6)
    trainer.save_checkpoint(tmp_path / "head.ckpt")
    restored = ClassifierModule.load_from_checkpoint(tmp_path / "head.ckpt", weights_only=True)
    np.testing.assert_array_equal(trainer.predict(restored, loader)[0], model.predict_proba(X))
