# Raw features, the frozen samples alone, and the paper's AdamW recipe.
name: paper
recipe:
  _target_: ksse.modules.head.LightningRecipe
  epochs: 10
  learning_rate: 1.0e-3
  weight_decay: 1.0e-5
  batch_size: 256
