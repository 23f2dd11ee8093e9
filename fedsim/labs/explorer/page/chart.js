// Line charts that stand one above another, over the same evenly spaced stops. They are laid out in
// percentages, so their text keeps its size, and a slider below them lines up at any width.

const stopAt = (stop, stops) => `${stops > 1 ? (100 * stop) / (stops - 1) : 50}%`;

// Each of `lines` has a `name`, a `style`, and `values` by stop, with gaps where none is known yet.
function chart({ title, stops, lines, levels, current }) {
  const [low, high] = [levels[0][0], levels.at(-1)[0]];
  const y = (value) => `${100 - (100 * (value - low)) / (high - low || 1)}%`;
  const x = (stop) => stopAt(stop, stops);
  const drawn = lines.map(({ style, values }) => {
    const points = values.flatMap((value, stop) => (value == null ? [] : [[x(stop), y(value)]]));
    return el("g", { class: `series ${style}` },
      points.slice(1).map(([x2, y2], n) => el("line", { x1: points[n][0], y1: points[n][1], x2, y2 })),
      points.map(([cx, cy]) => el("circle", { cx, cy, r: stops > 30 ? 0 : ".27em" })));
  });
  const keys = lines.filter(({ name }) => name).map(({ name, style }) => el("span", { class: `key ${style}` }, name));
  return el("figure", { class: "chart" }, el("figcaption", null, el("b", null, title), keys),
    el("svg", { role: "img", "aria-label": `${title}: ${lines.map(({ name }) => name).filter(Boolean).join(", ")}` },
      levels.map(([value, text]) => [
        el("line", { class: "rule", x1: 0, x2: "100%", y1: y(value), y2: y(value) }),
        el("text", { x: "-.8em", y: y(value), dy: ".35em", "text-anchor": "end" }, text)]),
      current != null && el("line", { class: "cursor", x1: x(current), x2: x(current), y1: "-5%", y2: "105%" }),
      drawn));
}

function ticks(labels, current) {
  const every = Math.ceil(labels.length / 12);
  return div("ticks", labels.map((label, stop) => stop % every === 0 &&
    el("span", { style: `left: ${stopAt(stop, labels.length)}`, class: stop === current && "now" }, label)));
}

const SHARES = [[0, "0%"], [1, "100%"]];

// The lowest and the highest value, as a chart's levels.
function extremes(values, format) {
  const present = values.filter((value) => value != null);
  return [Math.min(...present), Math.max(...present)].map((value) => [value, format(value)]);
}
