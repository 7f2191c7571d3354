"""The fused convolution as vector code, which LLVM compiles for the host CPU."""
