"""The same kernels tuned for XLA on a CPU, with their tiles and thresholds. All of those are measured."""
