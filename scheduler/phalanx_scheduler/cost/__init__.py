"""What things cost, in pure functions. `docs/cost-model.md` explains the model. Start at `predict.py`."""
