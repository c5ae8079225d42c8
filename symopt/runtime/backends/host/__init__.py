"""Generated C, built by the system's compiler and run on OpenMP's threads."""
