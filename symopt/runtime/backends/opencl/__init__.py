"""OpenCL. It imports pyopencl late, so that importing symopt starts no driver."""
