"""The model, written once for every back end: its settings, its weights and its forward pass."""
