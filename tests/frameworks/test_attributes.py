"""What is saved of a script's own objects, and how it comes back in another process's objects."""

import collections
import io
import threading
from importlib.util import find_spec

import pytest

from tests.support.needs import need


@pytest.fixture(autouse=True)
def _torch():
    need(find_spec("torch"), "torch is not installed")


class Callback:
    def __init__(self, **values):
        vars(self).update(values)


def carry_over(make, train):
    """Train one callback, and restore a new one from it. Return that, what was lost, and the save's size."""
    import torch

    from phalanx.job.adapters import attributes

    def begin():
        model = torch.nn.Linear(2, 2)
        callback = make(model)
        return callback, attributes.Attributes(model, lambda: attributes.of_callbacks([callback]), list)

    (old, saving), (new, restoring) = begin(), begin()
    train(old)
    torch.save(saving.capture(), file := io.BytesIO())
    file.seek(0)
    return new, restoring.restore(torch.load(file, weights_only=False), str), len(file.getvalue())


def test_a_large_tensor_is_saved_only_once_it_has_changed():
    import torch

    def make(_):
        return Callback(table=torch.ones(500_000), average=torch.zeros(200_000))

    new, lost, size = carry_over(make, lambda old: old.average.data[7:8].add_(1))

    assert (lost, new.average.sum(), new.table.sum()) == ([], 1, 500_000)
    assert 800_000 < size < 900_000


def test_what_other_objects_share_stays_shared():
    histories = []

    def make(model):
        histories.append(collections.defaultdict(lambda: collections.defaultdict(lambda: 5)))
        return Callback(history=histories[-1], model=model, weight=model.weight, lock=threading.Lock())

    def train(old):
        old.history["train"]["batches"] += 1

    new, lost, _ = carry_over(make, train)

    assert (lost, histories[1]["train"]["batches"], histories[1]["train"]["other"]) == ([], 6, 5)
    assert new.weight is new.model.weight


def test_a_setting_is_the_new_attempts_unless_training_has_changed_it():
    ports = iter([1, 2])

    new, _, _ = carry_over(
        lambda _: Callback(port=next(ports), phase="warm"), lambda old: setattr(old, "phase", "cool")
    )

    assert (new.port, new.phase) == (2, "cool")


def test_an_object_that_cannot_be_made_again_is_named():
    _, lost, _ = carry_over(
        lambda _: Callback(), lambda old: setattr(old, "helper", Callback(count=1, lock=threading.Lock()))
    )

    assert lost == ["Callback.helper"]


def test_an_attribute_that_grows_past_the_limit_is_named(monkeypatch):
    from phalanx.job.adapters import attributes, values

    monkeypatch.setattr(attributes, "warn", (warnings := []).append)

    carry_over(lambda _: Callback(seen=[]), lambda old: old.seen.extend(range(values.VALUES_MAX)))

    assert warnings == ["does not save Callback.seen, which has more than 1,000,000 values"]
