"""Generated Triton on torch's tensors. torch is imported with it, and Triton when it opens."""
