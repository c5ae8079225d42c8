"""Gradients of linear layers and embeddings that stay as their factors until the step."""
