"""Make-believe training: gangs that step together, save through a fence, and crash when a peer dies."""

from dataclasses import dataclass, field, replace

from phalanx_proto.protocol import Cause, Intent, Pace, Stall, TaskResult, TaskStatus

STEP_S = 0.5


class VirtualTask:
    def __init__(self, node, assignment):
        self.node = node
        self.world = node.world
        self.assignment = assignment
        self.launch = assignment.launch
        self.devices = self.launch.devices if self.launch else ()
        self.status = TaskStatus(assignment.id)
        self.at = self.world.now

    def begin(self):
        self._update(started=True)
        self.world.training.join(self)

    def instruct(self, assignment):
        if not self.assignment.intent.exceeds(assignment.intent):
            self.assignment = assignment
        if assignment.intent is Intent.KILL:
            self.conclude(Cause.INTERRUPTED)
        elif assignment.hung:
            self.conclude(Cause.HUNG)
        elif assignment.intent is Intent.TERMINATE:  # Many trainers exit 0 on SIGTERM.
            self.conclude(self.world.random.choice([Cause.COMPLETED, Cause.RANK_FAILED]))

    def progress(self, **changes):
        self._update(progress=replace(self._aged().progress, **changes))

    def conclude(self, cause):
        if self.status.result:
            return
        if not self.node.running:
            self.world.later(0.1, self.conclude, cause)
            return
        told, rank = self.assignment.intent is not Intent.RUN, self.launch.node_rank
        crashed = cause is Cause.RANK_FAILED
        result = TaskResult(cause, f"rank {rank}: {cause}", rank if crashed else None, int(crashed), "", told)
        if cause is Cause.HUNG:
            waits = self.world.training.gangs[self.status.id].stuck is not self
            calls = "all_reduce < train" if waits else "load < train"
            result = replace(
                result, stalls=(Stall(rank, None, communicating=waits, calls=calls, stack=calls),)
            )
        self._update(result=result, result_age_s=0.0)
        self.world.training.leave(self)
        self.world.later(self.node.dying_takes_s, lambda: self.status.ended or self._update(ended=True))

    def vanish(self, cause, detail):
        if not self.status.result:
            self._update(result=TaskResult(cause, detail), result_age_s=0.0)
        self._update(ended=True)
        self.world.training.leave(self)

    def _aged(self):
        status, since_s = self.status, self.world.now - self.at
        progress = replace(
            status.progress,
            checkpoint_age_s=status.progress.checkpoint_age_s + since_s,
            age_s=status.progress.age_s + since_s,
        )
        return replace(status, progress=progress, result_age_s=status.result_age_s + since_s)

    def _update(self, **changes):
        self.status, self.at = replace(self._aged(), **changes), self.world.now
        self.world.later(0.001, self.node.hear_task, self)


@dataclass
class Gang:
    tasks: list = field(default_factory=list)
    step: int = 0
    answered: int = 0
    done: bool = False
    crashed_by_itself: bool = False
    stuck: VirtualTask | None = None


class Training:
    def __init__(self, world):
        self.world = world
        self.peers_crash = True  # Or else they hang in a collective.
        self.reports_steps = True
        self.heavy_rank = None  # One whose work is larger, wherever it runs.
        self.gangs = {}  # By task id, which names the attempt.
        self.checkpoints = {}  # The latest step, by job.
        self.fences = {}  # The attempt, by job.

    def join(self, task):
        attempt = task.status.id
        self.fences[attempt.job_id] = max(self.fences.get(attempt.job_id, 0), attempt.attempt)
        gang = self.gangs.setdefault(attempt, Gang())
        gang.tasks.append(task)
        if len(gang.tasks) == task.launch.nodes:
            gang.step = self.checkpoints.get(attempt.job_id, 0)
            for each in gang.tasks:
                each.progress(resumed_step=gang.step, listening=task.launch.command[4] == "1")
            self.world.later(STEP_S, self._step, attempt, gang)

    def leave(self, task):
        gang = self.gangs[task.status.id]
        if self.peers_crash and not gang.done:
            for peer in gang.tasks:
                self.world.later(self.world.random.uniform(0.005, 0.05), peer.conclude, Cause.RANK_FAILED)

    def _step(self, attempt, gang):
        if any(task.status.result for task in gang.tasks):
            return
        self.world.later(STEP_S, self._step, attempt, gang)
        if self.fences[attempt.job_id] > attempt.attempt:
            for task in gang.tasks:
                task.conclude(Cause.INTERRUPTED)
        elif not gang.stuck and all(task.node.running for task in gang.tasks):
            self._train(attempt, gang)

    def hang(self, task, *, still=True):
        gang = self.gangs[task.status.id]
        gang.stuck = task
        for each in gang.tasks:
            self.world.later(20, lambda each=each: each.status.result or each.progress(still_s=20.0 * still))

    def _report_step(self, gang):
        for task in gang.tasks:
            rank = task.launch.node_rank
            compute_s = 0.2 * task.node.slowness * (2 if rank == self.heavy_rank else 1)
            pace = Pace(
                STEP_S, STEP_S, compute_s, None, rank, compute_s, task.devices[0] if task.devices else ""
            )
            task.progress(step=gang.step, signs_of_life=gang.step, pace=pace)
            age_s = task.status.progress.age_s
            task.progress(last_step_s=age_s, startup_s=task.status.progress.startup_s or age_s)

    def _train(self, attempt, gang):
        leader = min(gang.tasks, key=lambda task: task.launch.node_rank)
        steps, save_every, crash_at, listens = map(int, leader.launch.command[1:])
        gang.step += 1
        if gang.step == crash_at:
            gang.crashed_by_itself = True
            gang.tasks[-1].conclude(Cause.RANK_FAILED)
            return
        if self.reports_steps:
            self._report_step(gang)
        asked = listens and leader.assignment.save_request > gang.answered
        if asked or (save_every and gang.step % save_every == 0):
            gang.answered, self.checkpoints[attempt.job_id] = leader.assignment.save_request, gang.step
            committer = self.world.random.choice(gang.tasks)
            saves = committer.status.progress.saves + 1
            committer.progress(
                saves=saves, checkpoint_step=gang.step, checkpoint_age_s=0.0, answered_request=gang.answered
            )
            leader.progress(save_s=0.2)
        stops = asked and leader.assignment.intent is Intent.SAVE_THEN_STOP
        if stops or gang.step >= steps:
            gang.done = True
            for task in gang.tasks:
                task.progress(finished=bool(listens) and gang.step >= steps)
                task.conclude(Cause.COMPLETED)
