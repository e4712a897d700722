"""Back ends run the forward pass and the sampler on one kind of hardware."""
