"""Random views of images, for contrastive learning."""
