"""The settings from which Lightning's training loader is made, as it may be anew in each epoch.

A callback may raise a data module's image size, and `train_dataloader` may draw another subset. A resumed run
must make its loader in the epoch, with the values and from the random state that the interrupted one did.
"""

from collections.abc import Callable, Mapping
from typing import Any

from .. import randomness
from ..loader_settings import is_plain
from .patching import overriding

Values = list[dict[str, Any]]


class DataSource:
    def __init__(self, trainer: Any) -> None:
        self._loop, source = trainer.fit_loop, trainer.fit_loop._data_source
        self._holders: Values = [trainer.lightning_module.hparams]
        if source.is_module():
            self._holders += [vars(source.instance), source.instance.hparams]
        self._first = self._plain_values()
        self._at_making = self._changes(), randomness.capture()

    def follow(self, make_if_due: Callable[[], None]) -> None:
        before, loader = (self._changes(), randomness.capture()), self._loop._combined_loader
        make_if_due()
        if self._loop._combined_loader is not loader:
            self._at_making = before

    def state(self) -> dict[str, Any]:
        made_in = self._loop._last_train_dl_reload_epoch
        return {"at_making": self._at_making, "made_in": made_in, "now": self._changes()}

    def make_again(self, saved: Mapping[str, Any]) -> None:
        values, generators = saved["at_making"]
        self.write(values)
        randomness.restore(generators)
        epoch = saved["made_in"]
        with overriding(self._loop.epoch_progress.current, processed=epoch, completed=epoch):
            self._loop.setup_data()
        self._at_making = values, generators

    def write(self, values: Values) -> None:
        for holder, changes in zip(self._holders, values, strict=False):
            for name, value in changes.items():
                holder[name] = value

    def _plain_values(self) -> Values:
        return [{name: each for name, each in holder.items() if is_plain(each)} for holder in self._holders]

    def _changes(self) -> Values:
        pairs = zip(self._plain_values(), self._first, strict=True)
        return [dict(now.items() - first.items()) for now, first in pairs]
