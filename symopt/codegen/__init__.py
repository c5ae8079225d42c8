"""From a graph to OpenCL C. Nothing here imports a driver."""
