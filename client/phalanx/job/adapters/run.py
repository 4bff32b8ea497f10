"""One call of `train()` or `fit()`: reporting its steps, saving it, stopping it and resuming it.

    DIR/adapter-saves/RUN/step-00000100/
        shared/             the framework's own checkpoint
        rank-0/state.pt     what the framework leaves out, such as the loader's position

These are checkpoints of `phalanx.job`, so they are atomic, checksummed and fenced. They are kept apart from
the script's own, and never touch those. When the script has just saved, its files are hard-linked into one of
ours, which costs no time and no space.

A save is taken only between steps, just before the next batch is fetched. The ranks vote on everything that
can fail on one of them alone, so that they give up together and training goes on.
"""

import json
import os
import shutil
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch

from .. import files, layout, packing, resuming
from ..agreement import Agreement
from ..background import Background
from ..peers import Peers
from ..position import Match, Position
from ..protocol import read_notices
from ..saving import Saver
from ..snapshots import Order, Snapshots
from . import identity, patching, traits, turns, workers
from .attributes import Attributes
from .iterators import Failures
from .outputs import Outputs
from .patching import NotUnderstoodError, warn
from .structure import Structure
from .timing import StepTimer

SAVES_KEPT = 2
LOADS_TRIED = 2  # A save that has failed to load in so many attempts is passed over.
_STATE, _COMMON, _BEGINNING = "state.pt", "common.pt", "beginning.json"
_UNRESUMABLE, _FAILED, _UNREACHED = "unresumable", "failed", "unreached"

# It returns the state that all ranks have alike, and this rank's own, without copying their tensors.
Capture = Callable[[], tuple[Any, Mapping[str, Any]]]


class Saved(NamedTuple):
    path: Path
    step: int
    state: dict[str, Any]  # It is this rank's.
    common: Any = None  # This is what `Capture` gave, if the framework has no checkpoint of its own there.
    is_from_memory: bool = False

    @property
    def shared(self) -> Path:
        return self.path / layout.SHARED


class Run:
    def __init__(
        self,
        framework: str,
        peers: Peers,
        settings: object,
        folders: Sequence[str],
        own: Callable[[], traits.Traits],
    ) -> None:
        """Raises NotUnderstoodError, on every rank, if the run cannot be looked after.

        `folders` are where it puts its outputs. Only rank 0 calls `own`, for the traits of the run.
        """
        self.peers, self.position = peers, Position()
        self.resuming: Saved | None = None  # It is set until training has gone on from there.
        self._framework = framework
        self._timer: StepTimer | None = None
        self._reporter = patching.reporter(peers.rank if peers.size > 1 else identity.own_rank())
        self._background, self._exits = Background(), ExitStack()
        prefix = f"{layout.ADAPTERS}/{framework.lower()}-"
        chosen = "", turns.Record({}, [], 0, 0)  # Rank 0 chooses for all.
        with self._together():
            self._ledger = identity.Ledger()
            identity.this_invocation()
            if peers.rank == 0:
                kind = identity.kind((peers.size, settings), folders)
                chosen = turns.choose(kind, own(), self._ledger, identity.environment().directory / prefix)
        (self._name, self._record), launch = peers.share((chosen, os.urandom(4).hex()))
        self._first_step = self._record.first_step
        self._environment = identity.environment()._replace(
            rank=peers.rank,
            world_size=peers.size,
            launch=launch,
            series=prefix + self._name,
        )
        self._folder = self._environment.saves
        self._outputs = Outputs(self._folder, folders)
        self._saver = Saver(self._environment, self._reporter)
        self._agreement = Agreement(self._environment, lambda: peers)
        self._step: int | None = None
        self._snapshots: Snapshots | None = None
        self._model: Any = None
        with self._together():
            if peers.rank == 0:
                self._claim_name()

    # Resuming.

    def find_save(self, named: Path | None, model: Any, device: Any, *, is_replicated: bool) -> Saved | None:
        """Find the save or snapshot to go on from.

        `named` is a checkpoint that the script itself asks for.
        """
        checkpoint = self._find_checkpoint(named)
        if is_replicated:
            self._start_snapshots(model)
            self.resuming = self._find_snapshot(checkpoint.step if checkpoint else self._first_step, device)
        else:
            self._reporter.say(
                "snapshots", f"none, as they need {self._framework} to run on one device or with DDP"
            )
        with self._together():
            if checkpoint and not self.resuming:
                state = torch.load(
                    checkpoint.folder(self.peers.rank) / _STATE, _on_this_device, weights_only=False
                )
                path = checkpoint.folder(0) / _COMMON
                common = torch.load(path, "cpu", weights_only=False) if path.exists() else None
                self.resuming = Saved(checkpoint.path, checkpoint.step, state, common)
        with self._sparing_the_run("could not put back the script's own checkpoints"):
            if self.peers.rank == 0:
                began_at = (self._folder / _BEGINNING).stat().st_mtime
                self._outputs.put_back(self.resuming.step if self.resuming else -1, began_at)
        self.peers.most(0)
        return self.resuming

    def relocated(self, value: Any) -> Any:
        """Move the paths in a value from the folders of the attempt that saved it to this one's."""
        return self._outputs.relocated(value, self.resuming.state.get("folders", ()) if self.resuming else ())

    def _start_snapshots(self, model: Any) -> None:
        # Saves that are set aside begin anew, and the snapshots that followed them must not be found.
        beginning = self.peers.share(
            self.peers.rank or identity.digest((self._folder / _BEGINNING).read_text())
        )
        environment = self._environment._replace(series=f"{self._environment.series}-{beginning}")
        self._model, self._snapshots = model, Snapshots(environment, self.peers, self._reporter)
        self._agreement.decide_snapshot = self._snapshots.decide

    def _find_snapshot(self, newer_than: int, device: Any) -> Saved | None:
        if self._snapshots and (found := self._snapshots.restore(newer_than)):
            try:
                with self._together():
                    common, own = packing.unpack(found[1], self.peers, device)
                return Saved(self._folder / "snapshot", found[0], own, common, is_from_memory=True)
            except NotUnderstoodError as error:
                warn(f"could not resume from its snapshot: {error}")
        return None

    def _find_checkpoint(self, named: Path | None) -> resuming.Checkpoint | None:
        failed: list[str] = []
        with self._together():
            if self.peers.rank == 0:
                self._heed_script(named)
                failed = self._saves_that_failed()
        failed = self.peers.share(failed)
        with self._together():
            return resuming.latest(self._environment, failed)

    def resume_data(
        self, loaders: list[Any], begin: Callable[[], Callable[[], Any]], own: Attributes
    ) -> None:
        """The script's own state is restored before this, and must be again after it."""
        assert self.resuming is not None
        saved, counts = self.resuming.state, own.replayed.counts()
        for is_new, rewind in own.starts_for_replay(saved["attributes"], self.relocated):
            if self.peers.most(is_new):
                match = self.position.resume(saved["position"], loaders, begin, self.peers.most, rewind)
                if match is not Match.DIFFERENT:
                    break
        own.replayed.write_counts(counts)
        if match is Match.SAME_SAMPLES:
            warn("resumed at its place in the data, but could not make all of its last batch as it had been")
        elif match is Match.DIFFERENT:
            self._begin_anew("its data does not come in the same order twice")

    def resume_attributes(self, own: Attributes) -> None:
        def start_again(iterator: str) -> NoReturn:
            traceback.print_exc()
            marks.write_text(json.dumps([*earlier, iterator]))
            warn(f"could not bring the iterator in {iterator} back to its place")
            patching.park()

        assert self.resuming is not None
        with self._sparing_the_run("could not bring the script's files to its new folder"):
            if self.peers.rank == 0:
                for old, new in own.moved_paths(self.resuming.state["attributes"]):
                    self._outputs.copy_over(old, new, (self._folder / _BEGINNING).stat().st_mtime)
        self.peers.most(0)
        marks = self._folder / f"{_UNREACHED}-{os.environ['PHALANX_JOB_ID']}-{self.peers.rank}"
        earlier = json.loads(marks.read_text()) if marks.exists() else []
        self._exits.callback(own.iterators.close)
        own.resume(self.resuming.state["attributes"], self.relocated, Failures(earlier, start_again))

    def resume_structure(self, structure: Structure, *, is_finished: bool) -> None:
        assert self.resuming is not None
        try:
            with self._together():
                if saved := self.resuming.state.get("structure"):
                    structure.restore(saved)
        except NotUnderstoodError as error:
            if not (is_finished and structure.has_all_weights(self.resuming.state["structure"])):
                self._begin_anew(str(error))

    def _begin_anew(self, reason: str) -> NoReturn:
        if self.peers.rank == 0:
            self._give_up_resuming(reason)
        self.peers.most(0)
        patching.park()

    def restart_if_resuming(self, error: Exception) -> None:
        """If our save could not be loaded, ask for another attempt instead of failing the job."""
        if self.resuming:
            traceback.print_exception(error)
            assert self._environment.holder is not None
            _, job_id, attempt = self._environment.holder
            (self._folder / f"{_FAILED}-{job_id}-{attempt}-{self.resuming.path.name}").touch()
            warn(f"could not resume from {self.resuming.path}: {patching.describe(error)}")
            patching.park()

    def _claim_name(self) -> None:
        unresumable = self._folder / f"{_UNRESUMABLE}-{os.environ['PHALANX_JOB_ID']}"
        if lock := self._ledger.lock(self._name):
            self._exits.enter_context(lock)
            self._ledger.take_up(self._name)
        else:
            self._give_up_resuming("two runs with the same command and settings train at once")
        if unresumable.exists():
            raise NotUnderstoodError(unresumable.read_text())

    def _give_up_resuming(self, reason: str) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / f"{_UNRESUMABLE}-{os.environ['PHALANX_JOB_ID']}").write_text(reason)

    def _heed_script(self, named: Path | None) -> None:
        """Set our saves aside, unless they continue from the checkpoint that the script names."""
        ours = layout.published(self._folder)
        if ours and named and not self._continues(named, self._folder / str(ours[-1])):
            self._folder.rename(self._folder.with_name(files.unique_name(f".set-aside-{self._folder.name}")))
        elif ours:
            return
        runs = [
            name for name in files.names_in(self._folder.parent) if name.startswith(self._framework.lower())
        ]
        kind = self._folder.name.rpartition("-")[0]  # `turns` has spoken of the runs of this kind.
        if any(not name.startswith(kind) and self._is_orphaned(name) for name in runs):
            warn("began a new run, as the saves that it has are of another command line, size or settings")
        self._folder.mkdir(parents=True, exist_ok=True)
        self._record.write(self._folder)
        (self._folder / _BEGINNING).write_text(json.dumps(_stamp(named)))

    def _is_orphaned(self, name: str) -> bool:
        """Whether an earlier attempt left this run unfinished, and no run of this attempt has taken it up."""
        folder = self._folder.with_name(name)
        is_from_before = (folder / _BEGINNING).stat().st_mtime < self._ledger.began_at()
        is_unfinished = bool(layout.published(folder)) and not (folder / layout.FINISHED).exists()
        return is_from_before and is_unfinished

    def _continues(self, named: Path, newest: Path) -> bool:
        """It must be what the run began from, or the script's own latest save with one of ours after it."""
        beginning = self._folder / _BEGINNING
        if not named.exists() or _stamp(named) == json.loads(beginning.read_text()):
            return True
        saved_at, alike = _saved_at(named), named.parent.glob(f"{named.name[:4]}*{named.suffix}")
        is_latest = all(_saved_at(other) <= saved_at for other in alike)
        return is_latest and beginning.stat().st_mtime <= saved_at <= _saved_at(newest)

    def _saves_that_failed(self) -> list[str]:
        prefix = f"{_FAILED}-{os.environ['PHALANX_JOB_ID']}-"
        marks = [name.removeprefix(prefix) for name in os.listdir(self._folder) if name.startswith(prefix)]
        saves = [mark.partition("-")[2] for mark in marks]
        return [name for name in saves if saves.count(name) >= LOADS_TRIED]

    # Training.

    def begin_training(self, model: Any, step: int) -> None:
        source = {"memory": 1} if self.resuming and self.resuming.is_from_memory else {}
        self.resuming, self._step = None, step
        with suppress(Exception):
            self._timer = StepTimer(model)
            self._exits.callback(self._timer.close)
        self._reporter.send("resumed", self._first_step + step, path=None, **source)
        self._reporter.say("adapter", f"{self._framework} pid={os.getpid()} same_size=1")
        self._exits.callback(self._reporter.send, "left", pid=os.getpid())

    def fetch(self, next_batch: Callable[[], Any]) -> Any:
        if self._timer is None:
            return self.position.fetch(next_batch)
        return self._timer.fetch(lambda: self.position.fetch(next_batch))

    def begin_work(self) -> None:
        if self._timer:
            self._timer.begin_work()

    def end_work(self, step: int) -> None:
        """A batch is done. `step` is the framework's count of optimizer steps."""
        if self._timer:
            self._timer.end_work()
        if step != self._step:
            compute_s, input_s = self._timer.take() if self._timer else (None, None)
            self._reporter.step(self._first_step + step, compute_s=compute_s, input_s=input_s)
            self._step = step

    def note_own_save(self, checkpoint: Path) -> None:
        self._outputs.note(checkpoint)

    def keep_own_saves(self, wanted: Sequence[str | None], step: int) -> None:
        """Call this before any save or snapshot of the step, with the checkpoints that may be read later."""
        with self._sparing_the_run("could not keep the script's own checkpoints for a restart"):
            if self.peers.rank == 0:
                self._outputs.keep(wanted, self._first_step + step)

    def should_save(self, step: int) -> bool:
        return self._agreement.poll(step, use_interval=True)

    def keep_between_saves(self, step: int, capture: Capture) -> None:
        """Take a snapshot if the last call of `should_save` has said so."""

        def pack() -> packing.Packed:
            position = self.position.state()
            try:
                common, own = capture()
            finally:
                self.position.restore_generators(position)
            state = packing.State(common, {**own, **self._beside(position)})
            return packing.Packed(state, self.peers, packing.buffers_of(self._model))

        if self._snapshots and self._agreement.snapshot_order:
            self._outputs.recent_steps.append(self._first_step + step)
            self._snapshots.obey(Order(*self._agreement.snapshot_order), self._first_step + step, pack)

    @property
    def may_save_in_background(self) -> bool:
        """A save that answers a notice is the framework's own, which its owner may want to load."""
        return self._snapshots is not None and not self._agreement.is_asked

    def save_in_background(self, step: int, capture: Capture) -> bool:
        """Training waits only for a copy of the state, which a thread then writes."""

        def copy(_: Path) -> Mapping[str, Any]:
            common, own = capture()
            copies[:] = [packing.on_host(common)] if self.peers.rank == 0 else []
            return own

        copies: list[Any] = []
        return self.save(step, copy, later=copies)

    def save(
        self,
        step: int,
        write: Callable[[Path], Mapping[str, Any]],
        *,
        is_last: bool = False,
        later: Sequence[Any] = (),
    ) -> bool:
        """Every rank's `write` adds to the shared folder, and returns the state that only that rank has."""
        began_s, step, request = time.monotonic(), self._first_step + step, self._agreement.request
        position = self.position.state()
        self._outputs.recent_steps.append(step)
        self._reporter.send("saving", step, rank=self._reporter.rank)
        try:
            folder = self._draft(step, lambda shared: {**write(shared), **self._beside(position)})
            keep = 1 if is_last else SAVES_KEPT
            self._background.start(lambda: self._hand_in(folder, step, request, keep, later), "a save")
            self._agreement.restart_interval()
            return True
        except NotUnderstoodError as error:
            warn(f"its {self._framework} adapter could not save: {error}")
            return False
        finally:
            self.position.restore_generators(position)  # A hook of the script's may have drawn from them.
            blocked_s = time.monotonic() - began_s
            self._reporter.send("unblocked", step, blocked_s=blocked_s, rank=self._reporter.rank)

    def link(self, source: Path, target: Path) -> None:
        """Make the script's own checkpoint a part of ours."""
        if self.peers.rank == 0 and source.is_dir():
            shutil.copytree(source, target, copy_function=os.link, dirs_exist_ok=True)
        elif self.peers.rank == 0:
            os.link(source, target)

    def unlink(self, checkpoint: Path) -> None:
        """Call this before the script writes over a checkpoint, which may be a part of one of our saves."""
        with suppress(OSError):
            for each in [checkpoint, *checkpoint.rglob("*")] if self.peers.rank == 0 else ():
                if each.is_file() and each.stat().st_nlink > 1:
                    each.unlink()

    def can_link(self, source: Path) -> bool:
        """All the ranks have finished writing `source` once this returns."""
        is_elsewhere, probe = False, self._folder / files.unique_name(".link")
        if self.peers.rank == 0:
            try:
                os.link(next(filter(Path.is_file, [source, *source.glob("*")])), probe)
                probe.unlink()
            except (OSError, StopIteration):
                is_elsewhere = True
        return not self.peers.most(is_elsewhere)

    def stop_if_told(self) -> None:
        """Call this after a save that `should_save` asked for."""
        if self._agreement.stop:
            self._park()

    def stop_if_cut_short(self) -> None:
        """A script's own signal handler may end training early, and the model is then half trained."""
        if self.peers.most(read_notices(self._environment.notices).stop):
            self._park()

    def finish(self, step: int) -> None:
        self._background.wait()
        with suppress(OSError):
            self._ledger.complete(identity.this_invocation())
            if self.peers.rank == 0:
                self._ledger.complete(self._name, self._first_step + step)
                self._note_finish()
                self._outputs.recent_steps.clear()
                self._outputs.prune()
        if self._snapshots:
            self._snapshots.close()
        self.resuming = None
        workers.end_replays()  # A run that had already finished has taken no step.

    def close(self) -> None:
        self._exits.close()

    def _note_finish(self) -> None:
        path, job_id = self._folder / layout.FINISHED, os.environ["PHALANX_JOB_ID"]
        if self.resuming and path.exists() and (other := path.read_text()) != job_id:
            warn(f"went on from the model that job {other} had finished; --fresh would train it again")
        path.write_text(job_id)

    def _park(self) -> NoReturn:
        self._background.wait()
        self.peers.most(0)  # The save is published once every rank has handed in its part.
        patching.park()

    def _draft(self, step: int, write: Callable[[Path], Mapping[str, Any]]) -> Path:
        self._background.wait()
        with ExitStack() as drafting:
            with self._together():
                folder = drafting.enter_context(self._saver.drafting(step))
                shared = folder.parent / layout.SHARED
                shared.mkdir(exist_ok=True)
                if self.peers.rank == 0:
                    drafting.push(lambda failure, *_: files.delete(shared) if failure else None)
                identity.keep_unseeded_choices()
            with self._together():
                torch.save(write(shared), folder / _STATE)
        return folder

    def _hand_in(self, folder: Path, step: int, request: int, keep: int, later: Sequence[Any]) -> None:
        try:
            for common in later:
                torch.save(common, folder / _COMMON)
            self._saver.hand_in(folder, step, request, keep)
        except Exception as error:
            warn(f"its {self._framework} adapter could not save: {patching.describe(error)}")

    def _beside(self, position: Any) -> dict[str, Any]:
        """Return what every save and snapshot has beside the framework's state."""
        return {"position": position, "folders": self._outputs.folders}

    @contextmanager
    def _sparing_the_run(self, problem: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            warn(f"{problem}: {patching.describe(error)}")

    @contextmanager
    def _together(self) -> Iterator[None]:
        """Wait for all the ranks, and raise NotUnderstoodError on each if the block failed on any."""
        problem = ""
        try:
            yield
        except Exception as error:
            problem = patching.describe(error)
        if problem := self.peers.most(problem):
            raise NotUnderstoodError(problem)


def step_aside(framework: str, error: Exception) -> None:
    warn(
        f"its {framework} adapter has stepped aside, so the script must save and resume by itself: "
        f"{patching.describe(error)}"
    )


def _stamp(path: Path | None) -> list[object] | None:
    return [str(path.resolve()), _saved_at(path)] if path and path.exists() else None


def _saved_at(path: Path) -> float:
    return max(each.stat().st_mtime for each in [path, *path.glob("*")])


def _on_this_device(storage: Any, location: str) -> Any:
    return storage if location == "cpu" else storage.cuda()
