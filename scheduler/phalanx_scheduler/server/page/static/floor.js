// Where each rack and node goes on the map, at each scale. Racks flow in rows, as words do.

// The largest first. Those with `text` draw a node as a sled with its name, and the rest as a square.
export const SCALES = [
  { width: 170, height: 32, gap: 4, pad: 8, title: 20, text: 12.5 },
  { width: 140, height: 22, gap: 3, pad: 6, title: 18, text: 11.5 },
  { width: 118, height: 16, gap: 2, pad: 5, title: 17, text: 10.5 },
  { width: 22, height: 22, gap: 3, pad: 5, title: 17 },
  { width: 14, height: 14, gap: 2, pad: 4, title: 16 },
  { width: 9, height: 9, gap: 1, pad: 2, title: 0 },
  { width: 6, height: 6, gap: 1, pad: 1, title: 0 },
  { width: 4, height: 4, gap: 1, pad: 0, title: 0 },
  { width: 4, height: 4, gap: 0, pad: 0, title: 0 },
  { width: 3, height: 3, gap: 0, pad: 0, title: 0 },
];

const SLEDS_HIGH = 18;
const SLED_STRETCH_MAX = 1.7;
const HEADING = 20;
const SMALL_HEADINGS_MAX = 8;

/** The largest scale at which all fits, or else the smallest. */
export function fittingScale(layout, width, height) {
  const found = SCALES.findIndex((scale) => new Floor(layout, scale, width).height <= height);
  return found < 0 ? SCALES.length - 1 : found;
}

export class Floor {
  racks = [];
  headings = [];
  height = 0;

  constructor(layout, scale, width) {
    const space = scale.title ? 10 : scale.gap + 2;
    this.scale = scale = scale.text ? stretched(layout, scale, width, space) : scale;
    const above = layout.racks.map((rack) => rack.path.slice(0, -1).join(" › "));
    const hasHeadings = scale.title > 0 || new Set(above).size <= SMALL_HEADINGS_MAX;
    let [x, y, first] = [0, 0, 0];
    layout.racks.forEach(({ path, size }, at) => {
      const columns = columnsFor(size, scale, width);
      const across = columns * (scale.width + scale.gap) - scale.gap + 2 * scale.pad;
      const down =
        Math.ceil(size / columns) * (scale.height + scale.gap) - scale.gap + 2 * scale.pad + scale.title;
      const isNewGroup = hasHeadings && above[at] !== (above[at - 1] ?? "");
      if (x && (isNewGroup || x + across > width)) [x, y] = [0, this.height + space];
      if (isNewGroup) {
        this.headings.push({ text: above[at], y });
        y += HEADING;
      }
      this.racks.push({
        name: path.at(-1) ?? "no rack",
        x,
        y,
        width: across,
        height: down,
        columns,
        first,
        size,
      });
      this.height = Math.max(this.height, y + down);
      x += across + space;
      first += size;
    });
  }

  rackOf(node) {
    return this.racks.find((rack) => node < rack.first + rack.size);
  }

  /** Its top left corner. */
  place(node, rack = this.rackOf(node)) {
    const { width, height, gap, pad, title } = this.scale;
    const at = node - rack.first;
    return {
      x: rack.x + pad + (at % rack.columns) * (width + gap),
      y: rack.y + pad + title + Math.floor(at / rack.columns) * (height + gap),
    };
  }

  nodeAt(x, y) {
    const { width, height, gap, pad, title } = this.scale;
    for (const rack of this.racks) {
      const column = Math.floor((x - rack.x - pad) / (width + gap));
      const at = Math.floor((y - rack.y - pad - title) / (height + gap)) * rack.columns + column;
      if (column >= 0 && column < rack.columns && at >= 0 && at < rack.size) return rack.first + at;
    }
    return null;
  }

  /** The nearest node in a direction, or the same one at the edge. */
  neighbour(node, [right, down]) {
    const from = this.place(node);
    let [best, least] = [node, Infinity];
    for (const rack of this.racks) {
      for (let other = rack.first; other < rack.first + rack.size; other++) {
        const { x, y } = this.place(other, rack);
        const ahead = (x - from.x) * right + (y - from.y) * down;
        const cost = ahead + 4 * Math.abs((x - from.x) * down + (y - from.y) * right);
        if (ahead > 0 && cost < least) [best, least] = [other, cost];
      }
    }
    return best;
  }
}

function columnsFor(size, scale, width) {
  const most = Math.floor((width - 2 * scale.pad + scale.gap) / (scale.width + scale.gap));
  return Math.max(1, Math.min(most, Math.ceil(scale.text ? size / SLEDS_HIGH : Math.sqrt(size))));
}

/** With sleds so wide that a row of racks fills the map. */
function stretched(layout, scale, width, space) {
  const columns = layout.racks.reduce((sum, rack) => sum + columnsFor(rack.size, scale, width), 0);
  const extra = 2 * scale.pad + space;
  const inRow = Math.max(1, Math.min(columns, Math.floor((width + space) / (scale.width + extra))));
  const widest = Math.floor((width + space) / inRow) - extra;
  return { ...scale, width: Math.min(widest, Math.round(SLED_STRETCH_MAX * scale.width)) };
}
