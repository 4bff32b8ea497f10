"""How good and how quick placement is. Each module's first lines give its method."""
