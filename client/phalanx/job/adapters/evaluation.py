"""Which data Trainer evaluates on, as a callback may give it another `eval_dataset`."""

from types import SimpleNamespace
from typing import Any

from .fields import Holds, Owner


class Evaluation:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        # With persistent workers, Trainer keeps its first loader and takes no notice of another data set.
        self._kept = SimpleNamespace(eval_dataset=None)

    def data_sets(self) -> list[Any]:
        data = self._trainer.eval_dataset
        return list(data.values()) if isinstance(data, dict) else [data]

    def owners(self) -> dict[str, Owner]:
        return {
            "evaluation": Owner(self._trainer, ("eval_dataset",).__contains__, Holds.VARIABLES),
            "kept loader": Owner(self._kept, holds=Holds.VARIABLES),
        }

    def note_kept_loader(self) -> None:
        if "eval" in (loaders := vars(self._trainer).get("_eval_dataloaders", {})):
            self._kept.eval_dataset = loaders["eval"].dataset

    def make_kept_loader(self) -> None:
        if self._kept.eval_dataset is not None:
            self._trainer.get_eval_dataloader(self._kept.eval_dataset)
