"""The fused convolution in Triton, for NVIDIA Hopper GPUs."""
