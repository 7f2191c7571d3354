"""The operations beneath the model: their reference forms, and kernels for them."""
