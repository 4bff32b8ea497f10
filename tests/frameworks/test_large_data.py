"""Of large data from before training only the edits are saved, and they all come back."""

import functools
import itertools
import operator
import pickle
import random
import re
import threading
import zlib
from array import array
from collections import UserDict
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.frameworks.restoring import Callback, History, carry_over, data_set, resumed
from tests.support.needs import need


@pytest.fixture(autouse=True)
def _torch():
    need(find_spec("torch"), "torch is not installed")


def test_a_large_tensor_is_saved_only_once_it_has_changed():
    import torch

    def make(_):
        return Callback(table=torch.ones(500_000), average=torch.zeros(200_000))

    new, lost, size = carry_over(make, lambda old: old.average.data[7:8].add_(1))

    assert (lost, new.average.sum(), new.table.sum()) == ([], 1, 500_000)
    assert 800_000 < size < 900_000


def test_data_that_has_not_changed_is_not_saved_however_many_hold_it():
    import torch

    from phalanx.job.adapters import attributes
    from phalanx.job.position import Position

    rows = torch.rand(200_000)
    validation, training = torch.utils.data.TensorDataset(rows), torch.utils.data.TensorDataset(rows)
    saving = attributes.Attributes(torch.nn.Linear(2, 2), dict, lambda: [validation, training], Position())
    saving.begin_epoch([torch.utils.data.DataLoader(training)])

    assert len(pickle.dumps(saving.capture())) < 4000


def put(*keys, value):
    """Return an edit that sets one item, however deep it lies."""
    return lambda rows: functools.reduce(operator.getitem, keys[:-1], rows).__setitem__(keys[-1], value)


def relabel_and_shuffle(rows):
    rows[7] = rows[7][0], 5
    random.Random(1).shuffle(rows)


def keep_every_other(rows):
    del rows[::2]


@pytest.mark.parametrize(
    ("make", "edit"),
    [
        (lambda: [(f"{each:>99}.jpg", 0) for each in range(90_000)], relabel_and_shuffle),
        (lambda: [{"text": f"{each:>99}"} for each in range(101_000)], lambda rows: rows[7].update(label=1)),
        (lambda: [SimpleNamespace(weight=each) for each in range(3000)], keep_every_other),
        (
            lambda: [SimpleNamespace(weight=1) for _ in range(3000)],
            lambda rows: vars(rows[7]).update(weight=2),
        ),
        (
            lambda: [SimpleNamespace(labels=[each]) for each in range(3000)],
            lambda rows: rows[7].labels.append(1),
        ),
        (lambda: {f"{each:>99}": 0 for each in range(90_000)}, lambda labels: labels.update(new=3)),
        (lambda: [[each] * 400 for each in range(400)], lambda rows: rows[5].append(-7)),
        (lambda: [0.5] * 2_100_000, put(7, value=1.5)),
        (lambda: [[0.5] * 1000 for _ in range(4100)], put(5, 7, value=1.5)),
        (
            lambda: [{"labels": [0], "text": f"{each:>99}"} for each in range(101_000)],
            put(7, "labels", 0, value=1),
        ),
        (lambda: [[[[[[SimpleNamespace(), 0]]]]] for _ in range(3000)], put(7, 0, 0, 0, 0, 1, value=1)),
        (lambda: [SimpleNamespace(tags=set()) for _ in range(3000)], lambda rows: rows[7].tags.add("hard")),
        (lambda: [(f"{each:>99}", -1) for each in range(90_000)], put(7, value=(f"{7:>99}", -2))),
        (lambda: {0: 1_000_003} | {f"{each:>99}": 0 for each in range(90_000)}, put(1, value=0)),
    ],
    ids=[
        *("files", "records", "filtered", "objects", "deep", "dictionary", "nested"),
        *("millions", "long rows", "inside many", "deeper", "a set", "equal hashes", "numbers as keys"),
    ],
)
def test_only_the_edits_to_large_data_are_saved(make, edit):
    (old, saving), (new, restoring) = data_set(make), data_set(make)
    assert len(pickle.dumps(saving.capture())) < 4000
    edit(old.samples)
    saved = pickle.dumps(saving.capture())
    restoring.restore(pickle.loads(saved), str)

    assert new.samples == old.samples != make() and new.alias is new.samples
    assert len(saved) < 20_000 + 4 * len(old.samples)


def in_a_ring(rows):
    for each in rows:
        each.rows, each.next = rows, rows[each.number - 1]


def in_documents(rows):
    for start in range(0, len(rows), 40):
        document = SimpleNamespace(sentences=[])
        for each in rows[start : start + 40]:
            document.sentences.append(vars(each).setdefault("sentence", SimpleNamespace(document=document)))


@pytest.mark.parametrize("link", [in_a_ring, in_documents])
def test_what_rows_share_or_refer_to_does_not_make_them_all_edits(link):
    def make():
        rows = [SimpleNamespace(number=each, labels=[each]) for each in range(5000)]
        link(rows)
        return rows

    (old, saving), (new, restoring) = data_set(make), data_set(make)
    old.samples.extend(old.samples[:2000])
    random.Random(1).shuffle(old.samples)
    saved = pickle.dumps(saving.capture())
    restoring.restore(pickle.loads(saved), str)

    assert [each.number for each in new.samples] == [each.number for each in old.samples]
    assert len(saved) < 32_000


def test_an_edit_to_what_all_rows_share_is_saved_once():
    def make():
        settings = {"size": 32}
        return [SimpleNamespace(number=each, settings=settings) for each in range(5000)]

    (old, saving), (new, restoring) = data_set(make), data_set(make)
    old.samples[0].settings["size"] = 64
    saved = pickle.dumps(saving.capture())
    restoring.restore(pickle.loads(saved), str)

    assert {each.settings["size"] for each in new.samples} == {64} and len(saved) < 24_000


def test_a_new_label_for_one_row_leaves_the_rows_that_shared_its_old_one():
    def make():
        labels = [[0], [1]]
        return [SimpleNamespace(label=labels[each % 2]) for each in range(3000)]

    (old, saving), (new, restoring) = data_set(make), data_set(make)
    old.samples[0].label, old.samples[2].label = old.samples[1].label, [5]
    restoring.restore(pickle.loads(pickle.dumps(saving.capture())), str)

    assert new.samples == old.samples and new.samples[0].label is new.samples[1].label


def test_rows_keep_their_views_and_what_cannot_be_saved_through_two_restarts():
    import torch

    def make():
        return [(each, threading.Lock(), 0) for each in torch.arange(30_000.0).view(-1, 10)]

    attempts = [data_set(make) for _ in range(3)]
    rows = attempts[0][0].samples
    rows[7] = *rows[7][:2], 1
    for (_, saving), (new, restoring) in itertools.pairwise(attempts):
        view, saved = new.samples[7][0], pickle.dumps(saving.capture())
        restoring.restore(pickle.loads(saved), str)

        assert new.samples[7][0] is view and new.samples[7][2] == 1 and len(saved) < 30_000


def test_an_edit_inside_a_row_is_undone_for_the_replay_of_its_epoch():
    def make():
        return [SimpleNamespace(labels=[0]) for _ in range(3000)]

    (old, saving), (new, restoring) = data_set(make), data_set(make)
    old.samples[7].labels[0] = old.samples[7].weight = 1
    saved = pickle.loads(pickle.dumps(saving.capture()))
    restoring.restore(saved, str)
    next(restoring.starts_for_replay(saved, str))
    assert new.samples == make()

    restoring.restore(saved, str)
    assert new.samples == old.samples


@pytest.mark.parametrize("kind", [int, str, object])
def test_a_new_subset_does_not_overwrite_the_array_that_the_first_was_cut_from(kind):
    import numpy

    def make():
        pool = numpy.arange(6).astype(kind)
        return {"pool": pool, "active": pool[:2]}

    (old, saving), (new, restoring) = data_set(make), data_set(make)
    old.samples["active"] = old.samples["pool"][[5, 4]]
    restoring.restore(pickle.loads(pickle.dumps(saving.capture())), str)

    assert [list(map(int, each)) for each in new.samples.values()] == [[0, 1, 2, 3, 4, 5], [5, 4]]


def test_a_cell_that_cannot_be_saved_moves_with_its_row():
    import numpy

    (old, saving), (new, restoring) = (
        data_set(lambda: numpy.array([[each, range(each)] for each in range(9)], object)) for _ in range(2)
    )
    old.samples[:] = old.samples[::-1].copy()
    restoring.restore(pickle.loads(pickle.dumps(saving.capture())), str)

    assert new.samples.tolist() == [[each, range(each)] for each in reversed(range(9))]


def test_windows_on_one_series_are_read_as_that_series(monkeypatch):
    import numpy

    def make():
        series = numpy.zeros(10_000)
        return [series[each : each + 1000] for each in range(5000)]

    _, saving = data_set(make)
    sizes, crc32 = [], zlib.crc32
    monkeypatch.setattr(zlib, "crc32", lambda data: sizes.append(memoryview(data).nbytes) or crc32(data))
    saving.capture()

    assert 80_000 <= sum(sizes) < 500_000


def test_another_view_or_another_part_of_a_mapped_file_is_a_change(tmp_path):
    import numpy

    def make():
        orders = numpy.asarray(numpy.load(tmp_path / "orders.npy", mmap_mode="r"))
        return {"orders": orders, "order": orders[0], "labels": numpy.arange(9)}

    numpy.save(tmp_path / "orders.npy", [[0, 1], [1, 0]])
    (old, saving), (new, restoring) = data_set(make), data_set(make)
    old.samples.update(order=old.samples["orders"][1], labels=old.samples["labels"][::-1])
    restoring.restore(pickle.loads(pickle.dumps(saving.capture())), str)

    assert (new.samples["order"].tolist(), new.samples["labels"][0]) == ([1, 0], 8)


def test_a_block_that_a_first_hook_changes_and_training_puts_back_is_restored(monkeypatch):
    import numpy

    monkeypatch.setattr("phalanx.job.adapters.script_state._BYTES_MAX", 1 << 20)
    monkeypatch.setattr("phalanx.job.adapters.values._CHEAP_BYTES", 0)
    attempts = [data_set(lambda: numpy.ones(500_000)) for _ in range(3)]
    for data, _ in attempts:
        data.samples[7] = 0
    attempts[0][1].begin_step()
    attempts[0][0].samples[7] = 1

    for (_, saving), (new, restoring) in itertools.pairwise(attempts):
        restoring.restore(pickle.loads(pickle.dumps(saving.capture())), str)
        assert new.samples.all()


def test_one_element_of_one_rows_image_is_saved_and_the_tensors_can_still_be_resized():
    import torch

    def make():
        return [torch.zeros(5000, dtype=torch.bfloat16) for _ in range(1100)]

    (old, saving), (new, restoring) = data_set(make), data_set(make)
    old.samples[7].data[1] = 3
    restoring.restore(pickle.loads(pickle.dumps(saving.capture())), str)

    assert torch.stack(new.samples).nonzero().tolist() == [[7, 1]]
    assert len(old.samples[0].resize_(9000)) == 9000


@pytest.mark.parametrize("count", [1000, 200_000])
def test_a_swap_beside_a_missing_value_is_saved_and_so_are_shuffled_names(count):
    import numpy

    def make():
        names = numpy.arange(count).astype(str)
        return numpy.append(numpy.arange(float(count)), numpy.nan), names, names.astype(object)

    (old, saving), (new, restoring) = data_set(make), data_set(make)
    for each in old.samples:
        each[[1, 2]] = each[[2, 1]]
    restoring.restore(pickle.loads(pickle.dumps(saving.capture())), str)

    assert [each[:3].tolist() for each in new.samples] == [[0, 2, 1], *[["0", "2", "1"]] * 2]


VIEWS = {
    "whole": "table",
    "transposed": "table.T",
    "reversed": "table[::-1]",
    "some columns": "table[:, 1:300:2]",
    "a tensor": "torch.from_numpy(table).view(torch.bfloat16)[:, :-1]",
    "windows": "torch.from_numpy(table).view(-1).unfold(0, 50, 1)",
    "copied on write": "numpy.load(path, mmap_mode='c')",
    "a mapped tensor": "torch.from_file(str(path), shared=False, size=table.size, dtype=torch.int16)",
}


@pytest.mark.parametrize("view", VIEWS)
def test_only_the_changed_blocks_of_an_array_past_the_limit_are_saved(view, monkeypatch, tmp_path):
    import numpy
    import torch

    def make():
        table = numpy.zeros((30_000, 400), numpy.int16)
        return eval(VIEWS[view], {"table": table, "numpy": numpy, "torch": torch, "path": tmp_path / "a.npy"})

    monkeypatch.setattr("phalanx.job.adapters.script_state._BYTES_MAX", 1 << 20)
    numpy.save(tmp_path / "a.npy", numpy.zeros((30_000, 400), numpy.int16))
    (old, saving), (new, restoring) = data_set(make), data_set(make)
    assert len(pickle.dumps(saving.capture())) < 4000
    places = [(each,) * old.samples.ndim for each in (37, -2)]
    for place in places:
        (old.samples.data if torch.is_tensor(old.samples) else old.samples)[place] = 3
    restoring.restore(pickle.loads(pickle.dumps(saving.capture())), str)
    (third, restoring_again), saved = data_set(make), pickle.dumps(restoring.capture())
    restoring_again.restore(pickle.loads(saved), str)

    assert [each.samples[place] for each in (new, third) for place in places] == [3] * 4
    assert len(saved) < 300_000 and new.alias is new.samples


@pytest.mark.parametrize("is_cheap", [True, False], ids=["read at each epoch", "read at each save"])
@pytest.mark.parametrize("is_array", [True, False], ids=["array", "list"])
def test_restarted_workers_get_the_edits_from_before_their_epoch_alone(is_array, is_cheap, monkeypatch):
    import numpy

    def make():
        return numpy.full(200_000, "old") if is_array else [f"{each:>999}" for each in range(9000)]

    def edits_at_replay(saving):
        new, restoring = data_set(make)
        next(restoring.starts_for_replay(pickle.loads(pickle.dumps(saving.capture())), str))
        return [number for number in range(9) if new.samples[number] == new.alias[number] == "new"]

    if not is_cheap:
        monkeypatch.setattr("phalanx.job.adapters.rows._CHEAP", 0)
        monkeypatch.setattr("phalanx.job.adapters.values._CHEAP_BYTES", 0)
    old, saving = data_set(make)
    old.samples[1] = "new"
    saving.begin_epoch([old])
    assert edits_at_replay(saving) == [1]
    old.samples[2] = "new"
    assert edits_at_replay(saving) == [1]
    old.samples[3] = "new"
    saving.begin_epoch([old])
    old.samples[4] = "new"
    assert edits_at_replay(saving) == [1, 2, 3]


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_a_large_mapped_file_is_not_read(mode, tmp_path):
    import numpy

    with open(path := tmp_path / "tokens", "wb") as file:
        file.truncate(size := 4 << 30)
    _, saving = data_set(lambda: numpy.asarray(numpy.memmap(path, mode=mode)))
    saved = pickle.dumps(saving.capture())

    mapping = Path("/proc/self/smaps").read_text().partition(str(path))[2]
    assert int(re.search(r"Rss: *(\d+)", mapping)[1]) << 10 < size // 4 and len(saved) < 4000


@pytest.mark.parametrize("kind", ["bool", "bfloat16", "float32", "int64", "complex64"])
def test_the_sum_for_a_device_shows_a_swap_and_a_change_of_signs(kind, monkeypatch):
    import torch

    from phalanx.job.adapters import blocks

    monkeypatch.setattr(blocks, "_DEVICE_PIECE", 50)
    first = torch.eye(20).to(getattr(torch, kind)).T
    others = [first.flip(0), first[[*range(18), 19, 18]], ~first if kind == "bool" else -first]

    sums = [int(blocks.sum_on_device(each)) for each in (first, first.contiguous(), *others)]

    assert sums[0] == sums[1] and len(set(sums)) == 4


def test_a_new_row_is_not_taken_for_the_old_one_whose_address_it_has():
    import torch

    def make(_):
        rows = [torch.tensor(float(each)) for each in range(1500)]
        return Callback(read=lambda: rows)

    def train(old):
        for number in range(200):
            old.read()[number] = -old.read()[number]

    new, lost, _ = carry_over(make, train)

    assert (lost, new.read()) == ([], [-each if each < 200 else each for each in range(1500)])


def test_labels_are_saved_beside_features_that_are_too_large_to_be():
    import torch

    def make(_):
        tensors = torch.zeros(1).expand(80_000_000), torch.zeros(200_000)
        return Callback(read=lambda: tensors)

    new, lost, size = carry_over(make, lambda old: old.read()[1][7].add_(1))

    assert (lost, new.read()[1].sum()) == ([], 1) and size < 900_000


def test_only_the_changed_columns_of_a_large_table_are_saved():
    need(find_spec("pandas"), "pandas is not installed")
    import pandas

    def make(_):
        numbers = pandas.Series(range(50_000))
        text = numbers.astype(str) + " words" * 9
        kinds = {
            "kind": (numbers % 3).astype("category"),
            "count": numbers.astype("Int64"),
            "ids": [[1]] * 50_000,
        }
        return Callback(rows=pandas.DataFrame({"text": text, "label": 0, **kinds}))

    def train(old):
        old.rows.loc[7, "label"] = 1

    new, lost, size = carry_over(make, train)

    assert (lost, new.rows.index[new.rows.label == 1].tolist(), new.rows.shape) == ([], [7], (50_000, 5))
    assert 400_000 < size < 450_000


def test_a_table_keeps_the_index_that_training_gave_it():
    need(find_spec("pandas"), "pandas is not installed")
    import pandas

    new, lost, _ = carry_over(
        lambda _: Callback(rows=pandas.DataFrame({"label": [0, 1]})),
        lambda old: setattr(old.rows, "index", [5, 9]),
    )

    assert (lost, new.rows.label.to_dict()) == ([], {5: 0, 9: 1})


def test_a_generator_in_a_row_of_long_data_goes_on():
    old, new = resumed(lambda: list(map(random.Random, range(1100))), lambda old, _: old.samples[7].random())

    assert new.samples[7].random() == old.samples[7].random()


@pytest.mark.parametrize("kind", [dict, UserDict])
def test_neither_a_cache_of_samples_nor_what_a_new_loader_was_made_with_is_saved(kind):
    import torch

    from phalanx.job.adapters import attributes
    from phalanx.job.position import Position

    class Caching(torch.utils.data.Dataset):
        def __init__(self):
            self.cache = kind()

        def __getitem__(self, index):
            return self.cache.setdefault(index, torch.rand(5000))

    data, loaders = Caching(), []
    saving = attributes.Attributes(torch.nn.Linear(2, 2), dict, lambda: [data, loaders], Position())
    with saving.noting_what_is_made():
        table = torch.rand(5000)
        loaders.append(
            torch.utils.data.DataLoader(data, sampler=range(3), collate_fn=lambda rows: rows[0] * table)
        )
    saving.begin_epoch(loaders)
    saving.caches.watch(iter(loaders[0]).__next__)

    assert data.cache and len(pickle.dumps(saving.capture())) < 4000


def test_two_names_of_one_list_keep_the_edits_to_its_rows_when_one_is_filtered():
    def train(old, _):
        old.samples[2].label = 1
        old.alias = old.samples[::2]

    _, new = resumed(lambda: [Callback(label=0) for _ in range(1100)], train)

    assert (new.samples[2].label, len(new.samples), len(new.alias)) == (1, 1100, 550)
    assert new.alias[1] is new.samples[2]


def test_a_row_that_training_adds_stays_whole_through_later_restores():
    def train(old, _):
        old.samples += [Callback(label=1), {"tokens": [Callback(label=2)]}]

    _, new = resumed(lambda: [Callback(label=0) for _ in range(1100)], train)

    for rows in (new.samples, new.at_first_restore):
        assert (rows[-2].label, rows[-1]["tokens"][0].label) == (1, 2)


def test_many_edited_rows_still_share_their_settings():
    def make():
        settings = {"length": 8}
        return [{"label": 0, "settings": settings, "more": Callback} for _ in range(1200)]

    def train(old, _):
        for row in old.samples[:1100]:
            row.update(label=1, more=None)

    _, new = resumed(make, train)

    assert sum(row["label"] for row in new.samples) == 1100
    assert len({id(row["settings"]) for row in new.samples}) == 1


def test_rows_that_are_views_still_see_the_labels_that_they_were_cut_from():
    import torch

    def train(old, new):
        old.labels, new.labels = (each.samples[0]._base for each in (old, new))
        old.labels[5] += 1

    _, new = resumed(lambda: list(torch.zeros(1100, 2)), train)
    new.labels[5] += 1

    assert new.samples[5].tolist() == [2, 2]


@pytest.mark.parametrize("is_cut_again", [False, True])
def test_a_view_that_a_first_hook_cuts_is_not_written_through(is_cut_again):
    import numpy

    def train(old, new):
        old.alias, new.alias = old.samples[:3], new.samples[:3]
        old.samples[0] = 9
        old.alias = old.samples[::-1].copy()[:3] if is_cut_again else old.alias

    old, new = resumed(lambda: numpy.arange(8), train)

    assert (new.samples.tolist(), new.alias.tolist()) == (old.samples.tolist(), old.alias.tolist())
    assert numpy.shares_memory(new.alias, new.samples) != is_cut_again


def test_a_ragged_array_that_training_makes_is_saved():
    import numpy

    def train(old):
        old.neighbours = numpy.array([numpy.arange(1), numpy.arange(2)], object)

    new, lost, _ = carry_over(lambda _: Callback(neighbours=None), train)

    assert (lost, [each.tolist() for each in new.neighbours]) == ([], [[0], [0, 1]])


def test_so_is_an_edit_to_one_row_of_packed_numbers():
    _, new = resumed(lambda: [array("i", [0]) for _ in range(1100)], lambda old, _: old.samples[7].append(1))

    assert [number for number, row in enumerate(new.samples) if len(row) == 2] == [7]


def test_two_views_that_a_first_hook_makes_of_new_memory_still_share_it():
    import torch

    def train(old, new):
        for each in (old, new):
            each.grid = torch.zeros(6).view(2, 3)
            each.row = each.grid[0]
        old.grid += 1

    _, new = resumed(list, train)
    new.grid += 1

    assert new.row.tolist() == [2, 2, 2]


def test_only_the_edits_to_a_long_list_of_the_scripts_own_kind_are_saved():
    def train(old, _):
        old.samples[7].append(1)
        old.samples.reverse()

    old, new = resumed(lambda: History(History([number]) for number in range(1100)), train)

    assert (new.samples, new.samples[-8].best, type(new.samples)) == (old.samples, 1, History)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_data_sets_new_sparse_graph_is_kept_as_its_epoch_begins():
    import torch

    def train(old, _):
        old.graph = torch.eye(3).to_sparse_csr()

    _, new = resumed(list, train)

    assert new.graph.to_dense().trace() == 3
