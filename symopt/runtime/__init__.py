"""Devices, memory and executables."""
