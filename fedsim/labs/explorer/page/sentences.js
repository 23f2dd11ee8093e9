// Step 3: the span, which token stood where, and which sentence it continues.

const MOST_ROWS = 14;
const MOST_COLUMNS = 14;
const LETTERS_BEFORE = 70;

// Runs of positions whose tokens fit in the grid, each with those tokens' rows and the unused ones.
function gridPages({ tokens, sentences, distances }) {
  const at = (position) => sentences.flatMap(({ ids }) => ids.slice(position, position + 1));
  const unused = tokens.filter((token) => !sentences.some(({ ids }) => ids.includes(token)));
  const pages = [];
  for (const position of distances[0].keys()) {
    const page = pages.at(-1);
    const more = new Set([...(page?.tokens ?? []), ...at(position)]);
    if (page && more.size <= MOST_ROWS && page.positions.length < MOST_COLUMNS) {
      page.positions.push(position);
      page.tokens = [...more];
    } else pages.push({ positions: [position], tokens: [...new Set(at(position))] });
  }
  return pages.map((page) => ({ ...page, tokens: [...page.tokens, ...unused.slice(0, 2)] }));
}

// The span as a plane. Returns it with a function that gives each token its height at a position.
function spanPicture(tokens, labels, distanceOf, { tolerance, distances }) {
  const farthest = Math.max(10 * tolerance, ...distances.map((row) => Math.max(...row)));
  const points = tokens.map((token, place) => {
    const lane = [0, 2, 1, 3][place % 4]; // so that neighbors' labels are far apart
    const [x, y] = [70 + (480 * (place + 0.5)) / tokens.length - 6 * lane, 300 + 29 * lane];
    const [stalk, ball] = [el("line", { class: "stalk", y2: -1 }),
      el("g", { class: "ball" }, el("circle", { r: 7 }), words(0, -12, shortened(labels[token], 14)))];
    const node = el("g", { transform: `translate(${x} ${y})`, "data-tokens": token }, el("circle", { class: "shadow", r: 3 }), stalk, ball);
    return { token, stalk, ball, node };
  });
  const picture = drawing(600, 430, "The span as a plane. Tokens that stood at this position lie in it, and the others float above it.",
    el("polygon", { class: "plane", points: "62,268 596,268 538,402 4,402" }),
    words(8, 424, "In the span: it fits at this position", "start", "note"), words(8, 18, "Far from the span: it was not here", "start", "note"),
    points.map(({ node }) => node));
  function place(position) {
    for (const { token, stalk, ball, node } of points) {
      const distance = distanceOf(token, position);
      const height = distance < tolerance ? 0 : 30 + (200 * Math.log(distance / tolerance)) / Math.log(farthest / tolerance);
      node.classList.toggle("inside", height === 0);
      ball.style.translate = `0 ${-height}px`;
      stalk.style.scale = `1 ${height}`;
    }
  }
  return [picture, place];
}

function gridTable({ tokens, positions }, labels, distanceOf, tolerance, current) {
  const now = (position) => (position === current ? "now" : null);
  const cell = (token, position) => {
    const inside = distanceOf(token, position) < tolerance;
    return el("td", { class: now(position), title: `Distance ${compact(distanceOf(token, position))}`, "data-tokens": inside && token }, inside && "●");
  };
  return el("table", { class: "grid" },
    el("tr", null, el("th", { scope: "col" }, "Position"), positions.map((position) => el("th", { scope: "col", class: now(position) }, position + 1))),
    tokens.map((token) => el("tr", null, el("th", { scope: "row", "data-tokens": token }, labels[token]), positions.map((position) => cell(token, position)))));
}

function growingSentence({ ids, candidates }, pieces, labels, position) {
  let end = 0;
  const begun = pieces.filter(([, tokens]) => (end += tokens.length) - tokens.length <= position);
  const spans = tokenized(begun, (tokens, start) => (position < start + tokens.length ? "newest" : null));
  let letters = 0;
  const first = begun.findLastIndex(([text]) => (letters += text.length) > LETTERS_BEFORE) + 1;
  const [letter, bytes] = begun.at(-1);
  const name = (token) => (token === ids[position] && bytes.length > 1 ? `part of ${letter}` : labels[token]);
  const chips = (candidates[position] ?? []).map(({ token, distance, kept }) => el("li", { class: kept && "kept", "data-tokens": token },
    `${kept ? "✓" : "✗"} ${name(token)} `, el("small", null, `(${compact(distance)})`)));
  const last = position === ids.length - 1 && !chips.length && candidates.length > 0;
  return div("growing", line(first > 0 && "…", spans.slice(first)),
    last ? soft("The last token is read from the last layer.") : el("ul", { class: "chips" }, chips));
}

function spanFigure({ spans, labels, texts }) {
  const distanceOf = (token, position) => spans.distances[spans.tokens.indexOf(token)][position];
  const [plane, grid, growth] = [div(), div(), div()];
  const [pages, stops] = [gridPages(spans), spans.distances[0].length];
  const cut = spans.sentences.some(({ ids }) => ids.length > stops);
  let [open, place] = [];
  function show(position) {
    remember("position", position);
    const page = pages.find(({ positions }) => positions.includes(position));
    if (page !== open) {
      const [picture, mover] = spanPicture(page.tokens, labels, distanceOf, spans);
      [open, place] = [page, mover];
      fill(plane, picture);
    }
    place(position);
    fill(grid, gridTable(page, labels, distanceOf, spans.tolerance, position));
    fill(growth, spans.sentences.map((sentence, n) => growingSentence(sentence, texts[n], labels, position)));
    return `Position ${position + 1} of ${cut ? "the first " : ""}${stops}`;
  }
  return [
    player("Position", stops, show, { start: index("position", stops, 1), milliseconds: 900 }),
    div("columns spans result",
      panel("Which tokens fall in the span?", plane, soft(`Only height is measured. The span has ${spans.rank} of ${spans.width} dimensions.`)),
      panel("So which stood where?", grid, soft(spans.by_position ? "A dot is a pair in the span. Where tokens repeat, some false pairs pass too."
        : "This model's first layer knows no positions, so a token that was used fits at all of them.")),
      panel("Which sentence does each continue?", growth,
        soft("The next layer's input depends on all the tokens before, so the same test joins them up. In brackets is the distance."))),
  ];
}

const SENTENCE_TITLES = {
  read: "The sentences grow back",
  partly: "Parts of the sentences come back",
  unread: "No sentence comes back",
  unknown: "In which order did the words come?",
};

function sentencesStep() {
  say({
    title: SENTENCE_TITLES.unknown,
    lead: ["A layer's update is a weighted sum of the inputs that the layer saw, so they all lie in a thin slice of space: its ", term("span"), ". The server works out the input that a guess would give, and measures how far it is from that span."],
    question: "A span can only be so wide. What happens when a batch has more tokens than the layer has dimensions?",
  });
  aboutUpload("reading", (frame) => {
    const { title, told, tone, kind } = outcome(frame, SENTENCE_TITLES);
    const why = frame.why_not || (kind === "read" || kind === "partly" ? "This update shows no span, so a longer search read it, by each token's part in the gradient." : "");
    const moral = kind === "unread" && " That shows only that this attack failed. Only an ε bounds every attack.";
    say({ title, tone, lesson: [told, moral, !frame.spans && why && ` ${why}`] });
    const own = truths(frame.pairs);
    fill(figure, frame.spans && kind !== "unread" ? spanFigure(frame) : div("columns result",
      own.length > 0 && panel("Trained on", bounded("The private text", own)),
      panel("The server read", bounded("The server's guesses", frame.attacked !== false && guesses(frame.pairs)), attackNote(frame))));
  });
}
