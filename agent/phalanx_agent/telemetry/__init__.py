"""Where a node's devices and their readings come from: NVML, or a simulation."""
