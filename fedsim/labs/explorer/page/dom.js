"use strict";
// Building elements. Strings become text nodes, so nothing that a person types is read as markup.

const SVG_TAGS = new Set(["svg", "g", "rect", "text", "line", "polyline", "polygon", "circle"]);

function el(tag, attributes, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  node.append(...present(children));
  return node;
}

const present = (children) =>
  children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
const fill = (node, ...children) => node.replaceChildren(...present(children));
const byId = (id) => document.getElementById(id);
const div = (classes, ...children) => el("div", { class: classes }, ...children);
const p = (...children) => el("p", null, ...children);
const soft = (...children) => el("p", { class: "soft small" }, ...children);
const term = (word) => el("i", null, word);
const panel = (title, ...children) => el("section", { class: "panel" }, el("h3", null, title), ...children);
const drawing = (width, height, label, ...children) =>
  el("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label }, ...children);
const words = (x, y, text, anchor = "middle", classes = null) =>
  el("text", { x, y, "text-anchor": anchor, class: classes }, text);
// A box for text of any length, which scrolls by itself so that the page need not.
const bounded = (label, ...children) =>
  el("div", { class: "bounded-box", tabindex: 0, role: "group", "aria-label": label }, ...children);

const whole = (value) => Math.round(value).toLocaleString("en");
const compact = (value, roundingMode = "halfExpand") => value.toLocaleString("en",
  { notation: value < 1e15 ? "compact" : "scientific", maximumSignificantDigits: 2, roundingMode });
const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
const shortened = (text, most) => ([...text].length > most ? `${[...text].slice(0, most - 1).join("")}…` : text);

// A menu. `options` are pairs of a value and its text.
function menu(id, label, options, chosen, onChoose) {
  return el("select", { id, "aria-label": label, onchange: (event) => onChoose(event.target.value) },
    options.map(([value, text]) => el("option", { value, selected: `${value}` === `${chosen}` }, text)));
}

// A slider over 0 to `stops` - 1, with a button that plays it through. `show` returns its caption.
function player(label, stops, show, { start, milliseconds }) {
  let timer;
  const caption = el("output", { class: "caption" });
  const input = el("input", { type: "range", id: "slider", "aria-label": label, min: 0, max: stops - 1,
    oninput: () => { stop(); move(+input.value); } });
  const button = el("button", { class: "play", onclick: () => (timer ? stop() : play()) }, "Play");
  function move(index) {
    input.value = index;
    input.setAttribute("aria-valuetext", (caption.textContent = show(+input.value)));
  }
  function stop() {
    timer = clearInterval(timer);
    button.textContent = "Play";
  }
  function play() {
    if (+input.value === stops - 1) move(0);
    button.textContent = "Pause";
    timer = setInterval(() => {
      if (input.isConnected) move(+input.value + 1);
      if (!input.isConnected || +input.value === stops - 1) stop();
    }, milliseconds);
  }
  move(start);
  return div("controls", button, input, caption);
}
