// Signing in, and keeping the page up to date. What is chosen is in the address's fragment.

import { follow, token } from "./api.js";
import { Cluster } from "./cluster.js";
import { jobDetail, message, nodeDetail } from "./detail.js";
import { $, show } from "./dom.js";
import { ClusterMap } from "./map.js";
import { showPanels } from "./panels.js";
import { jobLink, moment, nodeLink } from "./words.js";

const PRIVATE = ["cluster", "figures", "legend", "readout", "detail", "queue", "running", "unwell", "ended"];

const map = new ClusterMap();
const main = document.querySelector("main");
let cluster = null;
let stopOverview, stopDetail;

function start() {
  stop();
  document.body.className = "";
  $("sign-in").hidden = true;
  show($("refusal"));
  show($("link"), "Connecting");
  stopOverview = follow(() => `cluster?layout=${cluster?.layout_id ?? ""}`, onSnapshot, onTrouble);
  followChoice();
}

function stop() {
  stopOverview?.();
  stopDetail?.();
  main.hidden = true;
  map.update((cluster = null));
  for (const id of PRIVATE) show($(id));
}

function signOut(why = "") {
  stop();
  token.forget();
  document.body.className = "signed-out";
  $("sign-in").hidden = false;
  show($("refusal"), why);
  $("token").focus();
}

function onSnapshot(snapshot) {
  cluster = new Cluster(snapshot, cluster);
  document.body.className = "";
  main.hidden = false;
  show($("link"), "Live");
  showPanels(cluster);
  map.update(cluster);
  return snapshot.refresh_s;
}

function onTrouble(error) {
  if (error.status === 401 || error.status === 403) return signOut(error.message);
  if (error.status === undefined) reportError(error);
  document.body.className = "stale";
  show($("link"), cluster ? `As of ${moment(cluster.now)}: ${error.message}` : error.message);
}

function followChoice() {
  const choice = new URLSearchParams(location.hash.slice(1));
  const [job, node] = [choice.get("job"), choice.get("node")];
  const onError = (error) => error.status === 404 && show($("detail"), message("Not found", error.message));
  stopDetail?.();
  map.choose({ node });
  if (job) {
    const onJob = (view) => {
      show($("detail"), jobDetail(view));
      map.choose({ nodes: view.job.running_nodes ? view.job.attempts.at(-1).nodes : null });
    };
    stopDetail = follow(() => `jobs/${encodeURIComponent(job)}`, onJob, onError);
  } else if (node) {
    stopDetail = follow(
      () => `nodes/${encodeURIComponent(node)}`,
      (view) => show($("detail"), nodeDetail(view)),
      onError,
    );
  }
  const hint = "Choose a job to see its attempts, checkpoints and faults, or a node to see its devices.";
  show($("detail"), job || node ? message(job ? `Job ${job}` : node, "Loading") : message("Timeline", hint));
}

/** Moves a token from the address to the tab's storage, so that a link copied from the page has none. */
function takeToken() {
  const fragment = new URLSearchParams(location.hash.slice(1));
  if (!fragment.has("token")) return false;
  token.set(fragment.get("token"));
  fragment.delete("token");
  history.replaceState(null, "", location.pathname + (fragment.size ? `#${fragment}` : ""));
  return true;
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  show($("theme"), theme === "dark" ? "Light" : "Dark");
  map.redraw();
}

const system = matchMedia("(prefers-color-scheme: dark)");
const usualTheme = () => setTheme(localStorage.getItem("theme") ?? (system.matches ? "dark" : "light"));
system.addEventListener("change", usualTheme);
$("theme").addEventListener("click", () => {
  localStorage.setItem("theme", document.documentElement.dataset.theme === "dark" ? "light" : "dark");
  usualTheme();
});

$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  token.set($("token").value);
  event.target.reset();
  start();
});
$("sign-out").addEventListener("click", () => signOut());
$("find").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = event.target.elements[0].value.trim();
  const isJob = /^#?\d+$/.test(text) && !cluster?.layout.numbers.has(text);
  location.hash = isJob ? jobLink(text.replace("#", "")) : text && nodeLink(text);
});
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && location.hash) location.hash = "";
});
addEventListener("hashchange", () => {
  if (takeToken()) start();
  else if (token.get()) {
    followChoice();
    if (cluster) showPanels(cluster);
    if (location.hash && document.activeElement !== $("map"))
      $("detail").scrollIntoView({ block: "nearest" });
  }
});

usualTheme();
takeToken();
if (token.get()) start();
else signOut();
