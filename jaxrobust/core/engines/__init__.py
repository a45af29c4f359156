"""Order statistics, geometry and selection, built on the kernels."""
