"""Devices, memory and executables. The only package that imports pyopencl, and it does so late."""
