"""Saves a callback or a data set, and restores it into a new one as a restart would."""

import io
import pickle
import random


class Callback:
    def __init__(self, **values):
        vars(self).update(values)


def carry_over(make, train, *, is_last=False):
    """Train one callback, and restore a new one from it. Return that, what was lost, and the save's size."""
    import torch

    from phalanx.job.adapters import attributes
    from phalanx.job.position import Position

    def begin():
        model = torch.nn.Linear(2, 2)
        callback = make(model)
        return callback, attributes.Attributes(
            model, lambda: attributes.of_callbacks([callback]), list, Position()
        )

    (old, saving), (new, restoring) = begin(), begin()
    train(old)
    torch.save(saving.capture(), file := io.BytesIO())
    file.seek(0)
    lost = restoring.restore(saved := torch.load(file, weights_only=False), str)
    if is_last:
        restoring.resume(saved, str, None)
    return new, lost, len(file.getvalue())


def data_set(make):
    """Begin to train on a data set. Return it, and what saves it."""
    import torch

    from phalanx.job.adapters import attributes
    from phalanx.job.position import Position

    class Samples(torch.utils.data.Dataset):
        def __init__(self):
            self.samples = self.alias = make()

    data = Samples()
    own = attributes.Attributes(torch.nn.Linear(2, 2), dict, lambda: [data], Position())
    own.begin_epoch([data])
    return data, own


def resumed(make, train):
    """Train one data set, and restore a new one as a run does, several times over. Return both."""
    (old, saving), (new, restoring) = data_set(make), data_set(make)
    train(old, new)
    saving.begin_epoch([old])
    saved = pickle.loads(pickle.dumps(saving.capture()))
    restoring.restore(saved, str)
    new.at_first_restore = list(new.samples)  # A loader may be made of these.
    next(restoring.starts_for_replay(saved, str))
    restoring.resume(saved, str, None)
    return old, new


class History(list):
    def append(self, value):
        self.best = min(value, getattr(self, "best", value))
        super().append(value)


class StartAgain(BaseException):
    pass


def attempt(script, saved, count, failures=()):
    """Resume a new script, and return what it draws and its next save."""
    import torch

    from phalanx.job import randomness
    from phalanx.job.adapters import attributes, iterators, side_loaders
    from phalanx.job.position import Position

    def start_again(name):
        raise StartAgain(name)

    side_loaders.install()
    torch.manual_seed(0)
    random.seed(0)
    callback = script()
    own = attributes.Attributes(
        torch.nn.Linear(2, 2), lambda: attributes.of_callbacks([callback]), list, Position()
    )
    if saved:
        state, generators = torch.load(io.BytesIO(saved), weights_only=False)
        own.restore(state, str)
        randomness.restore(generators)
        own.resume(state, str, iterators.Failures(failures, start_again))
    own.begin_step()
    drawn = [(repr(callback.draw()), torch.rand(()).item()) for _ in range(count)]
    torch.save((own.capture(), randomness.capture()), file := io.BytesIO())
    own.iterators.close()
    vars(callback).clear()  # A loader's workers are slow to stop if the collector has to free them.
    return drawn, file.getvalue()
