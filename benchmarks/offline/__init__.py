"""What vendors' compilers make of the OpenCL GPU schedule. It needs no GPU, and times nothing."""
