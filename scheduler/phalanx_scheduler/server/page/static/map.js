// The map's controls: colouring, zoom, scrolling, the pointer and the keyboard.

import { MODES } from "./colours.js";
import { $, show } from "./dom.js";
import { Floor, SCALES, fittingScale } from "./floor.js";
import { paint } from "./paint.js";
import { nodeLink } from "./words.js";

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const HINT = "Point at a node, or move over the map with the arrow keys.";
const HEIGHT_MIN = 320;
const WINDOW_SHARE = 0.62;
const SCROLLBAR = 12;

export class ClusterMap {
  #view = $("map");
  #canvas = this.#view.querySelector("canvas");
  #cluster = null;
  #floor = null;
  #width = 0;
  #scale = 0;
  #isZoomed = false;
  #cursor = null;
  #chosen = {};
  #frame = null;

  constructor() {
    const view = this.#view;
    view.addEventListener("scroll", () => this.redraw());
    view.addEventListener("keydown", (event) => this.#onKey(event));
    view.addEventListener("pointermove", (event) => this.#point(this.#under(event)));
    view.addEventListener("pointerleave", () => this.#point(null));
    view.addEventListener("click", (event) => this.#open(this.#under(event)));
    $("modes").addEventListener("change", () => this.redraw());
    $("zoom-in").addEventListener("click", () => this.#zoom(-1));
    $("zoom-out").addEventListener("click", () => this.#zoom(1));
    addEventListener("resize", () => this.#arrange());
  }

  update(cluster) {
    const isRearranged = cluster?.layout !== this.#cluster?.layout;
    this.#cluster = cluster;
    if (isRearranged) this.#cursor = null;
    if (isRearranged || this.#width !== this.#view.offsetWidth) this.#arrange();
    this.redraw();
  }

  /** A `node` is ringed. With a job's `nodes`, all others fade. */
  choose(chosen) {
    const isNew = chosen.node !== this.#chosen.node;
    this.#chosen = chosen;
    if (isNew) this.#reveal(this.#cluster?.layout.numbers.get(chosen.node));
    this.redraw();
  }

  redraw() {
    this.#frame ??= requestAnimationFrame(() => {
      this.#frame = null;
      if (this.#cluster) this.#draw();
      else this.#canvas.getContext("2d").reset();
    });
  }

  #draw() {
    const began = performance.now();
    const [cluster, mode] = [this.#cluster, $("modes").querySelector(":checked").value];
    const { numbers } = cluster.layout;
    // Fading would falsify the colours of health and heat.
    const lit =
      mode === "job" && this.#chosen.nodes && new Set(this.#chosen.nodes.map((name) => numbers.get(name)));
    const ringed = [this.#cursor, numbers.get(this.#chosen.node)].filter(Number.isInteger);
    paint(this.#canvas, this.#view.scrollTop, { cluster, floor: this.#floor, mode, lit, ringed });
    show($("legend"), MODES[mode].legend(cluster));
    show($("readout"), this.#readout());
    performance.clearMeasures("map");
    performance.measure("map", { start: began });
  }

  #readout() {
    if (this.#cursor === null) return this.#cluster.size ? HINT : "No node has joined yet.";
    return `${this.#floor.rackOf(this.#cursor).name} · ${this.#cluster.describe(this.#cursor)}`;
  }

  #arrange() {
    if (!this.#cluster) return;
    const { layout } = this.#cluster;
    const most = Math.max(HEIGHT_MIN, Math.round(WINDOW_SHARE * innerHeight));
    let width = (this.#width = this.#view.offsetWidth);
    const fitting = fittingScale(layout, width, most);
    if (!this.#isZoomed) this.#scale = fitting;
    this.#isZoomed = this.#scale !== fitting;
    this.#floor = new Floor(layout, SCALES[this.#scale], width);
    if (this.#floor.height > most) this.#floor = new Floor(layout, SCALES[this.#scale], (width -= SCROLLBAR));

    // The canvas covers only what is in view: one as high as a zoomed map would pass a browser's limits.
    const height = Math.min(most, this.#floor.height);
    this.#view.style.height = `${height}px`;
    this.#canvas.parentElement.style.height = `${this.#floor.height}px`;
    this.#canvas.style.cssText = `width: ${width}px; height: ${height}px`;
    this.#canvas.width = Math.round(width * devicePixelRatio);
    this.#canvas.height = Math.round(height * devicePixelRatio);
    this.redraw();
  }

  #zoom(by) {
    const view = this.#view;
    const share = view.scrollTop / view.scrollHeight;
    this.#scale = Math.min(Math.max(this.#scale + by, 0), SCALES.length - 1);
    this.#isZoomed = true;
    this.#arrange();
    view.scrollTop = share * view.scrollHeight;
    this.#reveal(this.#cursor ?? this.#cluster.layout.numbers.get(this.#chosen.node));
  }

  #onKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || !this.#cluster.size) return;
    if (event.key in ARROWS) {
      const from = this.#cursor ?? this.#cluster.layout.numbers.get(this.#chosen.node);
      this.#point(from === undefined ? 0 : this.#floor.neighbour(from, ARROWS[event.key]));
      this.#reveal(this.#cursor);
    } else if (event.key === "Enter") this.#open(this.#cursor);
    else if (event.key === "+" || event.key === "=") this.#zoom(-1);
    else if (event.key === "-") this.#zoom(1);
    else return;
    event.preventDefault();
  }

  #under({ clientX, clientY }) {
    const { left, top } = this.#canvas.parentElement.getBoundingClientRect();
    return this.#floor.nodeAt(clientX - left, clientY - top);
  }

  #point(node) {
    if (node === this.#cursor) return;
    this.#cursor = node;
    this.#view.style.cursor = node === null ? "" : "pointer";
    this.redraw();
  }

  #open(node) {
    if (node !== null) location.hash = nodeLink(this.#cluster.layout.names[node]);
  }

  #reveal(node) {
    if (node === undefined) return;
    const [view, { y }] = [this.#view, this.#floor.place(node)];
    const isInView =
      y >= view.scrollTop && y + this.#floor.scale.height <= view.scrollTop + view.clientHeight;
    if (!isInView) view.scrollTop = y - view.clientHeight / 2;
  }
}
