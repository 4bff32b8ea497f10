"""What is saved of a script's own objects, and how it comes back in another process's objects."""

import collections
import gc
import itertools
import signal
import threading
import weakref
from array import array
from datetime import date
from decimal import Decimal
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.frameworks.restoring import Callback, History, carry_over
from tests.support.needs import need


@pytest.fixture(autouse=True)
def _torch():
    need(find_spec("torch"), "torch is not installed")


class Hyperparameters(dict):
    pass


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


def test_what_is_too_large_to_save_is_named(monkeypatch):
    from phalanx.job.adapters import attributes

    monkeypatch.setattr(attributes, "warn", (warnings := []).append)

    carry_over(
        lambda _: Callback(seen=[]),
        lambda old: old.seen.extend(bytes(1 << 16) + b"%d" % each for each in range(1025)),
    )

    assert warnings == ["does not save Callback.seen, which has more than 64 MiB"]


def test_what_training_has_not_changed_is_the_new_attempts_even_inside_what_it_has():
    import torch

    edits = iter(["old", "new"])

    def make(_):
        edit = next(edits)
        table, settings = torch.tensor([edit == "new"]), {"step": 0, "files": [edit], "names": [edit] * 2000}
        settings |= {"warming": True} | ({"added": 1} if edit == "new" else {})
        return Callback(settings=settings, test_table=lambda: table)

    def train(old):
        old.settings["step"] = 5
        del old.settings["warming"]

    new, lost, size = carry_over(make, train)

    assert (lost, new.test_table()) == ([], True)
    assert new.settings == {"step": 5, "files": ["new"], "names": ["new"] * 2000, "added": 1}
    assert size < 4000


def test_the_flag_of_a_signal_handler_does_not_stop_the_next_attempt():
    class Stopping(Callback):
        def handle(self, *_):
            print("stopping at", self.step, self.is_warm)
            self.signal, self.flags["stop"] = 10, True
            self.ask()

        def ask(self):
            self.is_asked = True

    def make(_):
        callback = Stopping(signal=None, step=0, is_warm=False, is_asked=False, flags={"stop": False})
        signal.signal(signal.SIGURG, callback.handle)
        return callback

    def train(old):
        old.step, old.is_warm = 7, True
        old.handle()

    try:
        new, lost, _ = carry_over(make, train)
    finally:
        signal.signal(signal.SIGURG, signal.SIG_DFL)

    assert (lost, new.signal, new.is_asked, new.flags) == ([], None, False, {"stop": False})
    assert (new.step, new.is_warm) == (7, True)


def test_a_flag_that_says_a_thing_was_made_is_not_restored_without_the_thing(tmp_path):
    class Lazy:
        def __init__(self):
            self.lock, self.is_ready, self.is_warm, self.has_folder, self.best = None, False, False, False, 9
            self.phase, self.has_decayed = 1, False

        def on_step_end(self, loss=1):
            if not self.is_ready:
                self.lock = threading.Lock()
                with self.lock:
                    self.is_ready = True
            if loss == 1:
                self.phase, self.phase_lock = 2, threading.Lock()
            if self.phase == 2 and not self.has_decayed:
                tmp_path.mkdir(exist_ok=True)
                self.best /= 2
                self.has_decayed = True
            if not self.has_folder:
                tmp_path.mkdir(exist_ok=True)
                self.has_folder = True
            if loss < self.best:
                self.best, self.best_lock = loss, threading.Lock()
            if not self.is_warm:
                self.is_warm = True

    new, _, _ = carry_over(lambda _: Lazy(), Lazy.on_step_end)

    assert (new.is_ready, new.has_folder, new.is_warm, new.best) == (False, False, True, 1)
    assert (new.phase, new.has_decayed) == (2, True)


def test_a_teacher_that_is_made_when_it_is_first_needed_is_made_again():
    import torch

    teacher = torch.nn.LSTM(2, 3)

    new, lost, _ = carry_over(lambda _: Callback(teacher=None), lambda old: setattr(old, "teacher", teacher))

    assert lost == [] and torch.equal(new.teacher(torch.ones(1, 2))[0], teacher(torch.ones(1, 2))[0])


def test_a_librarys_plain_object_is_made_again_and_so_is_a_method_of_the_scripts():
    import torch

    def train(old):
        old.prior, old.helper = torch.distributions.Normal(torch.ones(2), 3.0), Callback(count=2)
        old.helper.begin = old.helper.__init__

    new, lost, _ = carry_over(lambda _: Callback(), train)

    assert (lost, new.prior.variance.tolist(), new.helper.begin.__self__) == ([], [9, 9], new.helper)


def test_a_dictionary_may_have_the_scripts_objects_as_its_keys():
    def train(old):
        old.weights[list(old.weights)[1]] = 5

    new, lost, _ = carry_over(lambda _: Callback(weights={Callback(name=each): 1 for each in "ab"}), train)

    assert (lost, {task.name: each for task, each in new.weights.items()}) == ([], {"a": 1, "b": 5})


def test_a_class_that_one_fold_defines_does_not_keep_its_model_alive():
    models = []

    def make(model):
        class Local:
            __slots__ = ()

            def report(self):
                return model

        models.append(weakref.ref(model))
        return Callback(local=Local())

    carry_over(make, id)
    gc.collect()

    assert [each() for each in models] == [None, None]


def test_a_time_budget_does_not_count_the_time_that_the_job_was_down(monkeypatch):
    from phalanx.job.adapters import clocks

    now = {"wall": 1.8e9, "monotonic": 5000.5}
    monkeypatch.setattr(clocks, "_now", now.copy)
    old = clocks.Clocks()
    now.update(wall=1.8e9 + 60, monotonic=5060.5)
    saved = old.state()
    now.update(wall=1.8e9 + 9000, monotonic=20.5)  # It is another node.
    new = clocks.Clocks()

    assert now["wall"] - new.moved_on(1.8e9, now["wall"], ("began",), saved) == 60
    assert now["monotonic"] - new.moved_on(5000.5, 20.5, ("timer",), saved) == 60
    assert new.moved_on(1.8e9 + 100, now["wall"] + 100, ("deadline",), saved) - now["wall"] == 40
    assert new.moved_on(5100.5, 121.5, ("monotonic deadline",), saved) - now["monotonic"] == 40
    assert now["wall"] - new.moved_on(int(1.8e9), None, ("first batch",), saved) == 60
    assert new.moved_on(int(1.8e9), None, ("run_id",), saved) == 1.8e9
    assert new.moved_on(5010.5, 50.0, ("temperature",), saved) == 5010.5
    assert new.moved_on(5030.5, 0.0, ("sum of losses",), saved) == 5030.5


def test_a_layer_and_an_object_of_classes_that_a_function_defines_are_made_again():
    import torch

    from phalanx.job.adapters.structure import Structure

    class Gate(torch.nn.Module):
        pass

    old, new = (torch.nn.Sequential(torch.nn.Linear(2, 2)) for _ in range(2))
    saving, restoring = (Structure(each, is_followed=True) for each in (old, new))
    callback, _, _ = carry_over(lambda _: Callback(), lambda each: setattr(each, "gate", Gate()))
    old.append(Gate())
    restoring.restore(saving.capture())

    assert type(new[1]) is type(callback.gate) is Gate


def test_a_layer_that_cannot_be_made_again_is_not_passed_over():
    import torch

    from phalanx.job.adapters.patching import NotUnderstoodError
    from phalanx.job.adapters.structure import Structure

    old, new = (torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()) for _ in range(2))
    saving, restoring = (Structure(each, is_followed=True) for each in (old, new))
    old[1] = torch.nn.Tanh()
    old[1].lock = threading.Lock()

    with pytest.raises(NotUnderstoodError, match=r"changes model\.1 in"):
        restoring.restore(saving.capture())


def test_a_save_from_before_variables_were_saved_restores_its_rates_and_data_settings():
    import torch

    from phalanx.job.adapters import attributes, earlier_saves, layers
    from phalanx.job.position import Position

    model, data = (
        torch.nn.Sequential(torch.nn.Dropout(0.1)),
        Callback(loaders=0, _hparams=Hyperparameters(size=2)),
    )
    changes = [{}, {"loaders": 3}, {"size": 4}]
    saved = {
        "attributes": {},
        "rates": {("0", "p"): 0.3},
        "data": {"at_making": ([{}, {"loaders": 2}, {"size": 3}], {}), "now": changes},
    }
    owners = layers.owners(model) | {"datamodule": attributes.Owner(data)}
    restoring = attributes.Attributes(model, owners.copy, list, Position())

    earlier_saves.of_lightning(saved, [], "datamodule")

    with restoring.replayed.for_a_while(saved["data"]["at_making"][0]):
        assert vars(data) == {"loaders": 2, "_hparams": {"size": 3}}
    assert restoring.restore(saved["attributes"], str) == []
    assert (model[0].p, vars(data)) == (0.3, {"loaders": 3, "_hparams": {"size": 4}})


def test_a_tensor_that_training_replaces_or_makes_still_takes_gradients():
    import torch

    def train(old):
        old.replaced, old.made = (old.replaced * 2).detach().requires_grad_(), torch.ones(1).requires_grad_()

    new, lost, _ = carry_over(lambda _: Callback(replaced=torch.ones(1, requires_grad=True)), train)
    (new.replaced * new.made).backward()

    assert (lost, new.replaced.grad, new.made.grad) == ([], 1, 2)


def test_the_plain_values_of_pythons_own_library_are_saved():
    def values(count):
        numbers = [range(count), slice(count), Fraction(count, 7), Decimal(count)]
        return [*numbers, frozenset(range(count)), bytearray(count), array("i", range(count))]

    def make(_):
        return Callback(held=[*values(1), bytearray(9 << 20)])

    def train(old):
        old.held[:-1] = values(2)

    new, lost, _ = carry_over(make, train)

    assert (lost, new.held[:-1]) == ([], values(2))


class Recent(collections.deque):
    def __init__(self, size):
        super().__init__(maxlen=size)


class Seen(set):
    pass


class Meters(collections.UserDict):
    pass


@pytest.mark.parametrize("is_made_in_training", [False, True])
def test_a_scripts_own_kinds_of_collection_are_saved(is_made_in_training):
    def collections_of():
        plain = collections.UserList(), collections.ChainMap({}, {"rate": 1})
        return [History(), Recent(2), Seen(), Meters(), *plain]

    def train(old):
        history, recent, seen, meters, listed, chained = old.held = old.held or collections_of()
        for each in (3, 1, 2):
            history.append(each), recent.append(each), seen.add(each), listed.append(each)
            meters["loss"] = chained["rate"] = each

    train(calm := Callback(held=None))

    new, lost, _ = carry_over(lambda _: Callback(held=not is_made_in_training and collections_of()), train)

    assert (lost, new.held, new.held[0].best, new.held[1].maxlen) == ([], calm.held, 1, 2)
    assert list(map(type, new.held)) == list(map(type, calm.held))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["to_sparse", "to_sparse_csr"])
def test_a_sparse_tensor_is_saved_only_once_it_has_changed(layout):
    import torch

    def graph(size):
        return getattr(torch.ones(size, size), layout)()

    def train(old):
        old.replaced, old.added = graph(3), graph(4)
        old.edited.mul_(2)

    new, lost, size = carry_over(
        lambda _: Callback(kept=graph(300), replaced=graph(2), edited=graph(2)), train
    )

    sums = [each.to_dense().sum() for each in (new.kept, new.replaced, new.added, new.edited)]
    assert (lost, sums) == ([], [90_000, 9, 16, 8]) and size < 90_000


def test_each_of_several_numpy_numbers_paths_and_dates_gets_its_own_value():
    import numpy

    held = {"loss": numpy.float64(1), "score": numpy.float32(2), "path": Path("a"), "day": date(2020, 1, 1)}

    new, lost, _ = carry_over(lambda _: Callback(), lambda old: vars(old).update(held))

    assert (lost, vars(new)) == ([], held)


def test_a_holder_gets_the_value_that_has_replaced_one_which_it_shared():
    import torch

    def share(callback, size):
        callback.centres = torch.ones(size)
        callback.holder = [callback.centres]
        return callback

    new, _, _ = carry_over(lambda _: share(Callback(), 1), lambda old: share(old, 2))

    assert len(new.centres) == 2 and new.holder[0] is new.centres


def test_what_training_deletes_stays_deleted_and_what_an_edit_to_the_script_adds_is_kept():
    extras = itertools.cycle([{}, {"added": 1}])

    def make(_):
        extra = next(extras)
        return Callback(teacher=[], inner=Callback(warm=True, **extra), other=Callback(added=2), **extra)

    def train(old):
        del old.teacher, old.inner.warm

    early, new = (carry_over(make, train, is_last=each)[0] for each in (False, True))

    assert (early.teacher, early.inner.warm) == ([], True)  # A hook that runs again may delete them.
    assert (set(vars(new)), vars(new.inner)) == ({"inner", "other", "added"}, {"added": 1})


def test_a_list_of_files_or_a_sparse_tensor_from_inference_does_not_cost_its_holder_the_rest():
    import torch

    def train(old):
        with torch.inference_mode():
            old.held.update(locks=History([threading.Lock()]), graph=torch.eye(2).to_sparse(), count=4)

    new, lost, _ = carry_over(lambda _: Callback(held={"locks": None, "count": 0}), train)

    assert (lost, new.held["count"], new.held["graph"].sum()) == ([], 4, 2)
