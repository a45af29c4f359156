"""What a run is told: its flags, stage names and grids, resolved to one spelling and one id."""
