"""What runs and sweeps keep on disk, and reading it back."""
