# The words of docs/reference/ that the code does not hold. Run `make docs` after a change.
# Every setting needs an entry. A metric needs one only if there is more to say than its help text.

introductions:
  commands: |
    This page has the same text as `phalanx COMMAND --help`. [Running jobs](../jobs.md) and
    [running a cluster](../running.md) show the commands in use.

    Write durations as `90s`, `1h30m`, `7d` or `2-00:00:00`, and sizes as `512M` or `64G`, in powers of 1024. A bare
    number is refused. "GPU" means any accelerator. With `--json`, a command prints one JSON value and nothing else on
    standard output, with times in RFC 3339. A command exits with 0 on success, 1 on failure, and 2 on bad usage or input,
    except that `run` and `wait` [exit as the job does](../jobs.md#states-and-exit-statuses).
  settings: |
    Give a daemon its settings in a YAML file with `--settings FILE`, or one at a time with `--set KEY=VALUE`.
    A dot is a level of the file, so `--set queue.min_run=1m` is the same as `queue: {min_run: 1m}`.
    Write durations as `90s` or `7d`, and sizes as `64M`. [Running a cluster](../running.md#settings) says how to change them while the scheduler runs.

    Under `sources`, a period is from 0.1 s to a day and a timeout from 0.1 s to an hour. Paths there are absolute, and
    a path or a URL may have 1,024 characters.
  metrics: |
    [Monitoring](../monitoring.md) explains how to scrape these, and lists the dashboards and alerts that use them.
    Both daemons also export the standard `process_*` metrics. A standby exports only those and `phalanx_leader`.

    Metrics show only committed state. While the scheduler can neither write nor read its store, the gauges of jobs,
    nodes and the ledger are absent, and `phalanx_store_failed` is 1.

    The number of series is bounded whatever the size of the cluster:

    - Metrics with a `job_id` label cover the 200 largest running jobs. A figure that a job does not report is absent.
    - The `queued_*` and `team_*` metrics name the 100 teams that use and want the most, and sum the rest as `(others)`.
    - Past 2,000 series, the `ledger_*` metrics are summed over users, and then over teams. They are gauges because
      [time that counts as useful](../goodput.md) may yet be lost.
    - The `power_*` metrics cover the 1,000 fullest power budgets.

scheduler:
  beat: The time between an agent's heartbeats. See [how failures are detected](../architecture.md#failures).
  beats_per_second: The most heartbeats a second from the whole fleet. Agents slow down to stay under it, and at half speed begin to use relays.
  suspect_after_beats: A node that misses this many heartbeats gets no new work.
  patience_min_beats: A silent node must miss at least this many heartbeats before its jobs are restarted.
  patience_min: The shortest wait for a silent node before its jobs are restarted elsewhere.
  patience_max: The longest such wait. Between the two bounds, the wait is what a restart would cost.
  probe: How long a node has to answer after a rank on another of the job's nodes has crashed.
  reconnect_grace: The wait for a node that has not been heard since the scheduler started, or whose agent is restarting.
  brake_nodes: >
    When at least this many nodes are silent, and more than `brake_share` of the fleet, the scheduler suspects its own
    network and stops giving up on silent nodes.
  brake_share: The share of the fleet that must be silent for that.
  brake: How long the scheduler then holds off.
  kill_wait: The time from SIGTERM to SIGKILL.
  save_wait: The longest that a stop waits for [a save that is under way](../checkpoints.md#stopping).
  cleanup: If processes outlive SIGKILL for this long, the job goes on and their node is held.
  backoff_min: The first delay between restarts that make no progress. It doubles each time.
  backoff_max: The longest such delay.
  node_restarts: A job ends after this many restarts that are blamed on nodes, with no newer checkpoint.
  cluster_restarts: A job ends after this many restarts that are blamed on the cluster, with no newer checkpoint.
  node_mtbf: >
    A node's assumed mean time between failures, which its own record corrects. The default is from Llama 3, whose
    2,048 nodes had 419 unexpected interruptions in 54 days.
  assumed_save: How long a save is assumed to take until one is measured.
  checkpoint_interval_max: A cap on the [advised checkpoint interval](../checkpoints.md#when-to-save).
  history: Ended jobs are forgotten after this long. An array is forgotten as a whole, counting from the end of its last job.
  history_jobs: The most ended jobs that are kept.
  shell_idle: A [shell](../inside.md#a-shell) that has had no input or output, and has used no CPU, ends after this long.
  slurm.partitions: The pool that each of Slurm's [partitions](../slurm.md#for-the-administrator) stands for, or `*` for any.
  slurm.accounts: The team that each account stands for, or `*` for the user's own.
  slurm.qos: The priority that each QoS stands for.
  slurm.features: The pool or accelerator that each feature of `--constraint` stands for, or `*` if all nodes have it.
  notify.webhook: An address that gets a POST for each [message](../inside.md#messages).
  notify.smtp: The mail server, as `smtp://[USER:PASSWORD@]HOST[:PORT]` or `smtps://…`.
  notify.domain: The domain of the sender, and of users who give no address.
  cluster_file: The [cluster file](../clusters.md), which describes the site's accelerators and network.
  placing: >
    `priced` places jobs by the [cost model](../placement.md). `compact` and `first-fit` ignore the workload within a
    pool, and exist for [comparisons](../simulate.md).
  queue.turns: >
    `fair` uses [fair share](../queue.md#whose-turn-it-is). `arrival` goes by priority and age alone; if `backfill` is
    also false, no job passes a blocked one.
  queue.ageing: The wait that is worth one point of priority.
  queue.firm_after: A user who is under their share and has had no turn for this long goes ahead of all later arrivals.
  queue.usage_half_life: Past use counts half as much towards fair share after this long.
  queue.backfill: Whether jobs may [use reserved nodes](../queue.md#backfill) until they are needed.
  queue.guests: Whether preemptible jobs may [start ahead of a blocked job](../queue.md#backfill), which can then stop them.
  queue.long_run: A preemptible job [yields to newer ones](../queue.md#long-runs) after running this long. `0s` turns that off.
  queue.reservations: How many blocked jobs reserve nodes, for each accelerator or pool.
  queue.plan_ahead: If set, blocked jobs are [planned in time](../queue.md#planning-in-time) this far ahead, as Slurm's backfill does.
  queue.move_after: No job is [moved](../placement.md#moves) before it has run this long on its nodes. `0s` turns moves off.
  queue.move_share: A move, or a long run's repeated yield, may cost a job at most this share of its time on its nodes.
  queue.scatter_slowdown: A gang with no workload is taken to be slower by this share if it is under more lowest switches than it needs.
  queue.min_run: No job is preempted before it has run for this long.
  queue.recovery_claim: How long a job that has lost a node stays first in the queue and keeps its healthy nodes.
  queue.maintenance_lead: For this long before a [window](../queue.md#maintenance), only jobs that are preemptible or will end in time start on its nodes.
  queue.power_settle: After this long of steps, a job's measured draw replaces the catalogue's limit in [power budgets](../placement.md#power).
  limits.login_min_uid: No [login host](../security.md#login-hosts) may vouch for an account with a lower uid.
  limits.max_priority: The highest priority that a user may give, unless `adduser --max-priority` says otherwise.
  limits.jobs_per_user: The most jobs that one user may have that have not ended.
  limits.calls_per_second: >
    The rate limit for one user, with bursts of ten seconds' worth. Ten jobs of a batch count as one call. Clients wait
    and try again.
  limits.open_calls: >
    The most open calls, such as `wait` and `logs -f`, for one user's token. A submission is open until it is answered,
    and a batch counts as one call for every ten jobs.
  limits.audit: How long the audit trail is kept.
  teams.NAME.weight: The [team's](../queue.md#teams-and-quotas) weight in fair share, from 0.000001 to 1,000,000. There may be 1,000 teams.
  teams.NAME.quota: "The accelerators that the team is guaranteed, by kind, as in `{H100: 64}`."
  teams.NAME.borrow: Whether the team's jobs may use more than its quota.
  teams.NAME.members: The users who may submit jobs for the team. `"*"` admits everyone.
  teams.NAME.groups: The members of these Unix groups, as the scheduler's host knows them, are members too. There may be 100.
  policy.users.NAME.default_time: The [time limit](../queue.md#time-limits) of a job that gives none. The name `"*"` stands for each user.
  policy.users.NAME.max_time: The longest time limit that a job of the user may have.
  policy.users.NAME.max_gpus: The most GPUs that the user's jobs may [hold at once](../queue.md#caps), counting spares.
  policy.users.NAME.max_running: The most jobs of the user that may run at once.
  policy.teams.NAME.default_time: The [time limit](../queue.md#time-limits) of a job that gives none. The name `"*"` stands for each team.
  policy.teams.NAME.max_time: The longest time limit that a job of the team may have.
  policy.teams.NAME.max_gpus: The most GPUs that the team's jobs may [hold at once](../queue.md#caps), counting spares.
  policy.teams.NAME.max_running: The most jobs of the team that may run at once.
  policy.teams.NAME.max_gpus_per_user: The most GPUs that one user may hold in the team.
  policy.teams.NAME.max_running_per_user: The most jobs that one user may run in the team.
  policy.pools.NAME.default_time: The [time limit](../queue.md#time-limits) of a job that gives none. The name `"*"` stands for each pool.
  policy.pools.NAME.max_time: The longest time limit that a job in the pool may have.
  policy.pools.NAME.max_gpus: The most GPUs that the jobs in the pool may [hold at once](../queue.md#caps), counting spares.
  policy.pools.NAME.max_running: The most jobs in the pool that may run at once.
  policy.pools.NAME.max_gpus_per_user: The most GPUs that one user may hold in the pool.
  policy.pools.NAME.max_running_per_user: The most jobs that one user may run in the pool.
  policy.reservations.NAME.team: The team for which the nodes are [reserved](../queue.md#nodes-for-one-team). There may be 100 reservations.
  policy.reservations.NAME.nodes: The nodes, as a host list such as `gpu[01-08]`.
  policy.reservations.NAME.start: When it begins, as in `2027-01-31T22:00+01:00`. Without it, the reservation is in force at once.
  policy.reservations.NAME.end: When it ends. Without it, the reservation lasts until it is removed.
  policy.idle.after: A job whose GPUs have been [idle](../queue.md#idle-gpus) for this long gets a notice. Without it, nothing is reclaimed.
  policy.idle.notice: The job is asked to save, and is paused, if they are still idle this long after the notice.
  policy.idle.below: GPUs are idle while their mean utilisation on every node is below this share, which may be up to 0.5.
  health.observe_only: Record what [automation](../health.md#holds) would do, and do none of it.
  health.hold_nodes: Automation may hold this many nodes, or `hold_share` of the fleet if that is more.
  health.hold_share: The share of the fleet that automation may hold.
  health.probation: For this long after automation returns a node to service, multi-node jobs avoid it if they can.
  health.relapses: After this many holds in a row that began on probation, a node stays held until `phalanx retest`.
  health.retry_after: A node that was held as a straggler, for failing jobs or for a slow burn-in is tried again after this long.
  health.burn_in_every: How often an idle node gets a [burn-in](../health.md#burn-in). `0s` turns routine tests off.
  health.move_grace: The time that a job gets to save before it leaves an unhealthy node, unless its own `--grace` is longer.
  health.cheap_restart: A job that cannot be asked to save is moved only while it has less unsaved work than this.
  health.coolant_celsius: Nodes are held when [the facility](../mqtt.md#facility-events) reports coolant warmer than this.
  health.hang_factor: A job is flagged as [hung](../health.md#hangs) after this many times the longest that it has needed before.
  health.hang_still: The least silence between steps that flags a job which is idle or has a stopped rank.
  health.hang_busy: The least silence that flags any other job, between steps or in the start-up of a restart.
  health.hang_save: The least silence that flags a job during a save.
  health.straggler_ratio: A rank is a [straggler](../health.md#stragglers) if it computes for this many times as long as the typical rank.
  health.straggler: How long a rank must stay slow to count as a straggler.
  health.starved_share: A job is [starved](../health.md#starved-jobs) if its devices compute for less than this share of the time.
  health.starved: How long a job must stay starved to be flagged.

agent:
  rank_log: How much of each rank's latest output the node keeps, in four segments.
  kept_logs_size: Past this size in all, the logs of ended tasks are deleted, oldest first.
  kept_logs_age: The logs of ended tasks are deleted after this long.
  fence_poll: The time between checks of a job's [fence](../checkpoints.md#the-fence).
  telemetry: The time between readings of the devices.
  expected_gpus: A node that [finds fewer GPUs](../telemetry.md) than this is held.
  cgroups: Put each task in a cgroup, where one can be made. With `false`, no [limits](../accounts.md#limits) are set.
  cgroup_parent: >
    The v2 cgroup in which tasks' cgroups are made, written as in `/proc/self/cgroup`. It is created if it is missing.
    By default it is the agent's own.
  isolation: Give each task its own [devices, CPUs, processes and scratch space](../accounts.md#isolation), if the agent is root.
  allow_unconfined: Run several accounts' jobs at once even if the node cannot keep them apart.
  processes: The most processes and threads that a task may have. By default it is its share of half the kernel's, and at least 4,096.
  scratch_size: The size of each task's scratch space. By default it is a [share of the free space](../accounts.md#isolation).
  scratch_dir: Scratch space is taken from this folder's disk. By default it is the state directory.
  kept_images_size: Past this size in all, [images](../images.md) that no job is using are deleted, least recently used first.
  pull_timeout: A pull of an image is given up after this long.
  cdi_dirs: Folders of [CDI specifications](../images.md#for-the-administrator), besides the usual two. A later one wins.
  prolog: A shell command that runs [before each task](../accounts.md#prolog-and-epilog).
  epilog: A shell command that runs after each task.
  prolog_timeout: A prolog that takes longer has failed.
  epilog_timeout: An epilog that takes longer has failed.
  allow_root: Run the jobs of root and of system [accounts](../accounts.md).
  allow_setuid: Let setuid programs work in jobs.
  min_uid: Accounts with a lower uid are system accounts.
  rules: A file of the site's own [health rules](../rules.md).
  reset_command: The shell command that [resets a device](../health.md#resets-and-reboots).
  reboot_command: The shell command that reboots the node.
  mend_timeout: The time limit for either of those commands.
  burn_in_python: A Python that has PyTorch, for [burn-ins](../health.md#burn-in). By default the agent tries its own.
  simulated_cooling: The cooling of a simulated node, `air` or `liquid`. By default it is the accelerator's usual one.
  sources.nvml: With `false`, the agent never loads [NVML](../telemetry.md#nvml).
  sources.nvml_timeout: The time limit for reading all GPUs once.
  sources.dcgm_url: The `http` or `https` URL of [dcgm-exporter](../telemetry.md#dcgm-exporter), with no credentials.
  sources.dcgm_every: The time between reads of the exporter.
  sources.dcgm_timeout: The time limit for one whole exchange with the exporter.
  sources.kernel_log: The [kernel log](../telemetry.md#kernel-log), which may be a plain file. With `null`, none is read.
  sources.infiniband: The sysfs directory of the RDMA adapters. With `null`, they are not read.
  sources.rdma_ports: Up to 256 [ports to judge](../rules.md#rdma-ports). By default, those that jobs use are judged.
  sources.rdma_ports_excluded: Up to 256 ports that are never read or judged.
  sources.links: >
    Where the [links between devices](../telemetry.md#links-between-devices) come from: `nvidia-smi`, or the path of a
    saved table. With `null`, they are unknown.
  sources.paths: Up to 32 directories that the agent's user must be able to write. Use a check to watch a read-only mount.
  sources.checks[].name: The name of a [check script](../telemetry.md#check-scripts). `checks` is a list of up to 32.
  sources.checks[].command: Its shell command, of up to 4,096 characters.
  sources.checks[].every: The time between its runs.
  sources.checks[].timeout: The time limit for one run.
  sources.devices.accelerator: >
    The name that jobs ask for. Set `devices` only to declare
    [other vendors' devices](../telemetry.md#other-vendors-devices).
  sources.devices.count: The number of devices, up to 256. They are numbered from 0.
  sources.devices.ids: The devices' ids, in place of `count`.
  sources.devices.variable: >
    The environment variable that shows a task its devices. It is known for AMD (`ROCR_VISIBLE_DEVICES`), TPUs
    (`TPU_VISIBLE_CHIPS`) and Neuron (`NEURON_RT_VISIBLE_CORES`).
  sources.devices.files: One file for each device, in order. A device whose file has gone is reported as `device-lost`.
  sources.amd: With `false`, the agent looks for no [AMD GPUs](../telemetry.md#amd-gpus).

both:
  mqtt.url: >
    The [broker](../mqtt.md), as `mqtt://[USER[:PASSWORD]@]HOST[:PORT]` (port 1883) or `mqtts://...` for TLS (port 8883),
    in at most 4,096 characters. Percent-encode `/?#[]%` in a password. With no URL, MQTT is off.
  mqtt.username: The user, if the URL names none. It may have 256 characters.
  mqtt.password_file: A file with the password, if the URL has none. It holds one line of UTF-8, of at most 4,096 bytes.
  mqtt.ca_file: >
    The certificates to trust, in PEM, in place of the system's. The broker's certificate and host name are always checked.
  mqtt.cert_file: A client certificate, in PEM.
  mqtt.key_file: That certificate's unencrypted key, in PEM, unless the key is in `cert_file`.
  mqtt.prefix: >
    The start of every topic and client id. Clusters that share a broker need one each. It may have 128 letters, digits
    and `_.:-`, with `/` between levels.

metrics:
  phalanx_beat_seconds: The interval grows with the fleet.
  phalanx_epoch: Agents use it to refuse an old leader.
  phalanx_job_concerns: The kinds include [hangs, stragglers and starved jobs](../health.md#hangs).
  phalanx_nodes_not_held: They are faulty but still in service, because of [the limits on automation](../health.md#limits-on-automation).
  phalanx_gpus: The state is `allocated`, `free`, `unavailable` or `off`.
  phalanx_queue_wait_seconds: Only waits that ended in a start count. The phase is `recovering` after a failure, and otherwise `queued`.
  phalanx_queued_jobs: Jobs that wait for a dependency, a back-off or their array's cap are left out.
  phalanx_queued_gpus: This counts the same jobs as `phalanx_queued_jobs`.
  phalanx_queued_longest_seconds: Of each user's queued jobs of one shape, only the first is considered.
  phalanx_job_phase_seconds: The [phases](../goodput.md#phases) are summed over all its attempts.
  phalanx_node_out_of_service: At most 500 are listed, lost nodes first, then held ones, then suspect ones.
  phalanx_agents: Only the 20 commonest versions are listed.
  phalanx_coolant_celsius: Only the 1,000 warmest switches are listed.
  phalanx_leak: At most 1,000 are listed.
  phalanx_certificate_expiry_timestamp_seconds: With TLS, there is a series for the `server` certificate and one for the `authority`.
  phalanx_mqtt_connected: It exists only when a broker is set.
  phalanx_mqtt_malformed_total: It exists only when a broker is set.
  phalanx_agent_fault: At most 32 are listed.
