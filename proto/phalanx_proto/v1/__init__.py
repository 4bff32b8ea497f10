"""Version 1 of the API. The `.proto` files are the reference; `make proto` generates the rest."""
