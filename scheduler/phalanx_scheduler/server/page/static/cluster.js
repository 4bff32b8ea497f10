// A snapshot joined with its layout. Nodes are numbered, and each fact about them is a column.

import { count } from "./words.js";

export class Cluster {
  /** The layout is sent only when it differs from that of the snapshot `before`. */
  constructor(snapshot, before) {
    Object.assign(this, snapshot);
    this.layout ??= before.layout;
    this.layout.numbers ??= new Map(this.layout.names.map((name, node) => [name, node]));
    this.size = this.layout.names.length;
    this.jobNames = new Map(this.running.jobs.map((job) => [job.id, job.name]));
    this.totals = this.#totals();
  }

  state(node) {
    return this.layout.states[this.nodes.state[node]];
  }

  kind(node) {
    return this.layout.kinds[this.layout.kind[node]];
  }

  describe(node) {
    const { job, jobs, used, celsius } = this.nodes;
    const { gpus, accelerator, simulated } = this.kind(node);
    const others = jobs[node] > 1 ? ` and ${count(jobs[node] - 1, "other")}` : "";
    const parts = [
      this.layout.names[node],
      this.state(node),
      gpus && `${used[node]} of ${gpus} ${simulated ? "simulated " : ""}${accelerator} in use`,
      job[node] && `job ${job[node]} ${this.jobNames.get(job[node]) ?? ""}`.trim() + others,
      celsius[node] && `${celsius[node]} °C`,
    ];
    return parts.filter(Boolean).join(" · ");
  }

  #totals() {
    const totals = { gpus: 0, used: 0, simulated: 0, hottest: 0, states: {} };
    for (let node = 0; node < this.size; node++) {
      const [kind, state] = [this.kind(node), this.state(node)];
      totals.gpus += kind.gpus;
      totals.used += this.nodes.used[node];
      totals.simulated += kind.simulated ? kind.gpus : 0;
      totals.hottest = Math.max(totals.hottest, this.nodes.celsius[node]);
      totals.states[state] = (totals.states[state] ?? 0) + 1;
    }
    return totals;
  }
}
