"""Import and export of weights and architectures in PyTorch and Caffe formats."""
