// The chosen job or node, in full.

import { jobColour, stateSwatch } from "./colours.js";
import { facts, h, swatch, table } from "./dom.js";
import { timeline } from "./timeline.js";
import { count, duration, jobLink, moment, nodeLink, number, percent, power, spaced } from "./words.js";

const NODES_NAMED = 3;

const close = () => h("a.last", { href: "#" }, "Close");
const simulated = (isSo) => isSo && h("span.badge", "simulated accelerators");
// It has a fixed place in the card, so that it stays open when what is above it changes.
const folded = (title, ...parts) => h("details", h("summary", title), parts);
const known = (value, format) => (value === null || value === undefined ? null : format(value));

export const message = (title, text) => [h("header", h("h2", title)), h("p.empty", text)];

export function jobDetail(view) {
  const { job, goodput } = view;
  const nodes = job.running_nodes || job.nodes;
  const heading = h("h2", h("span.quiet", `#${job.id} `), job.name);
  return [
    h(
      "header",
      swatch(jobColour(job.id)),
      heading,
      h("span.tag", job.state),
      simulated(goodput.simulated),
      close(),
    ),
    h(
      "div.body",
      facts({
        Owner: job.owner + (job.team && ` (${job.team})`),
        Size: count(nodes, "node") + (job.gpus_per_node ? ` × ${count(job.gpus_per_node, "GPU")}` : ""),
        "Run time": job.run_s > 0 && duration(job.run_s),
        Step: known(job.step, number),
        "Saved step": known(job.checkpoint_step, number),
        Restarts: job.restarts > 0 && job.restarts,
        Goodput: known(goodput.goodput, percent),
        "Exit status": job.exit_code,
      }),
      job.state !== "running" && job.reason && h("p", job.reason),
      job.concerns.map((concern) => h("p.bad", concern.text)),
      timeline(view),
      job.attempts.length > 0 &&
        table(
          ["Attempt", "Nodes", "Steps", "Saved", "Outcome"],
          job.attempts.map((each) => attemptRow(each, view)),
        ),
    ),
    folded(job.command.length ? "Command and events" : "Events", ownersPart(job), events(view.events)),
  ];
}

export function nodeDetail({ node, events: history }) {
  const where = node.path.map(({ level, name }) => `${level} ${name}`).join(" › ");
  const readings = new Map(node.readings.map((reading) => [reading.device, reading]));
  const heading = [stateSwatch(node.state), h("h2", node.name), h("span.tag", node.state)];
  return [
    h("header", heading, simulated(node.simulated && node.gpus > 0), close()),
    h(
      "div.body",
      facts({
        Where: where,
        Accelerators: node.gpus > 0 && `${node.free_gpus} of ${node.gpus} ${node.accelerator} free`,
        CPUs: `${node.free_cpus} of ${node.cpus} free`,
        Memory: `${number(Math.round(node.memory_bytes / 2 ** 30))} GiB`,
        Jobs: node.jobs.length > 0 && node.jobs.map((id) => [linkToJob(id), " "]),
      }),
      node.holds.map((hold) => h("p.bad", `Held by ${hold.owner}: ${hold.reason}`)),
      node.warning && h("p.bad", node.warning),
      node.devices.length > 0 &&
        table(
          ["Device", "Job", "Load", "Heat", "Power"],
          node.devices.map((each) => deviceRow(each, readings.get(each.id))),
        ),
    ),
    folded("Events", events(history)),
  ];
}

const linkToJob = (id) => h("a", { href: jobLink(id) }, `#${id}`);

function deviceRow(device, reading = {}) {
  const heat = known(reading.temperature_celsius, (celsius) => `${Math.round(celsius)} °C`);
  return [
    device.id,
    known(device.job_id, linkToJob),
    known(reading.utilization, percent),
    heat,
    known(reading.power_watts, power),
  ];
}

function attemptRow(attempt, { attempts }) {
  const named = attempt.nodes
    .slice(0, NODES_NAMED)
    .map((name) => [h("a", { href: nodeLink(name) }, name), " "]);
  const others = attempts[attempt.number].nodes - named.length;
  const blame = attempt.blame ? ` (blame: ${attempt.blame})` : "";
  return [
    attempt.number,
    [named, others > 0 && `+${number(others)}`],
    known(attempt.step, (step) => `${number(attempt.resumed_step ?? 0)} to ${number(step)}`),
    known(attempt.checkpoint_step, number),
    attempt.cause ? (attempt.detail || spaced(attempt.cause)) + blame : attempt.detail || "under way",
  ];
}

/** The scheduler sends these to the job's owner and to administrators only. */
function ownersPart(job) {
  const lines = job.attempts.findLast((attempt) => attempt.first_failure)?.first_failure.last_lines;
  return [
    job.command.length > 0 && [
      h("pre", job.command.join(" ")),
      facts({ Directory: job.workdir, Checkpoints: job.checkpoint_dir }),
    ],
    lines && [h("h3", "Last lines of the rank that failed first"), h("pre", lines)],
  ];
}

const events = (notes) =>
  table(
    ["When", "What", "Detail"],
    notes.map(({ at, kind, text }) => [moment(at), spaced(kind), text]),
  );
