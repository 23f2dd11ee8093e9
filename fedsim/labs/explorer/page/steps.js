// The five steps. Each returns its elements at once, and fills `result` when its frame arrives.

const resultBox = () => el("div", { class: "result" });

function roundStep() {
  const result = resultBox();
  const boxes = state.sentences.map((lines, client) => el("textarea",
    { id: `client-${client}`, rows: 3, dir: "auto", readonly: OFFLINE !== null, spellcheck: "false",
      oninput: (event) => { state.sentences[client] = event.target.value.split("\n"); } },
    lines.join("\n")));
  const train = () => load("round/1", result, ({ weights, clients }) => [
    el("div", { class: "clients" }, clients.map((client) => el("div", null,
      el("p", { class: "arrow" }, `↓ client ${client.client} sends back ${whole(weights)} numbers`),
      el("div", { class: "party" },
        el("p", { class: "numbers" }, client.numbers.map((value) => value.toFixed(6)).join(" "), " …"),
        el("h3", null, "From those alone, the server reads"),
        client.pairs.map((pair) => el("p", { dir: "auto" }, pair.guess.length ? marked(pair.guess) : term("nothing"))))))),
    clients.some((client) => readCount(client)[0]) && lesson("No text was sent, and yet it came back. The next two steps show how."),
  ]);
  train();
  return [
    p("In ", term("federated learning"), ", text stays on its owner's device. Each client improves the shared model, and sends only the change in its weights: the ", term("update"), ". The server averages the updates."),
    el("div", { class: "party server" }, el("b", null, "The server"), " holds the weights of a small language model."),
    el("div", { class: "clients" }, boxes.map((box, client) => el("div", null,
      el("p", { class: "arrow" }, "↓ the weights go out"),
      el("div", { class: "party" }, el("label", { for: box.id }, el("b", null, `Client ${client}`), " trains on"), box)))),
    OFFLINE ? soft("This file holds results that were computed ahead. To type your own, run fedsim explore.")
      : el("div", { class: "controls" }, el("button", { class: "primary", onclick: train }, "Train and send"),
        el("span", { class: "soft" }, `Type your own: one sentence a line, at most ${state.overview.most_sentences} for a client.`)),
    result,
  ];
}

// A step about one upload, with buttons to choose whose.
function uploadStep(kind, draw) {
  const result = resultBox();
  const { targets } = currentRound();
  if (!targets.length) return p("No update counted in this round.");
  if (!targets.includes(state.target)) state.target = targets[0];
  const show = (target) => load(`${kind}/${state.round}/${(state.target = target)}`, result, draw);
  show(state.target);
  return [choice("Whose update", targets.map((t) => [t, whose(t)]), state.target, show), result];
}

const updateStep = () => uploadStep("update", ({ picture, used, why_no_picture }) => {
  if (!picture) return p(why_no_picture);
  const top = picture.rows.filter((row) => !row.typical);
  const hits = top.filter((row) => used.includes(row.token)).length;
  return el("div", { class: "columns" }, updatePicture(picture, used), el("div", null,
    p("The model cuts text into ", term("tokens"), ": words, or parts of words. Its first layer, the ", term("embedding"), ", is a table with a row of numbers for each token."),
    p("Training moves a row far only if its token was used. Here the server has sorted the update's rows by their length, and looked up whose they are."),
    used.length > 0 && lesson(`${hits} of these ${top.length} longest rows belong to tokens of the private text, marked ✓. That text has ${new Set(used).size} different tokens.`),
    p("So an update can give away the words. It takes one more idea to put them in order.")));
});

const readingStep = () => uploadStep("reading", (frame) => {
  const { grid, steps, tolerance } = frame;
  const [table, growth] = [el("div"), el("div")];
  const show = (position) => {
    fill(table, grid ? gridTable(grid, tolerance, position) : p(frame.why_no_grid));
    fill(growth, steps[position]?.map(growingSentence));
  };
  if (!steps.length) return [p(frame.why_no_grid), pairsTable(frame)];
  return [
    p("A layer's update is a weighted sum of the inputs that the layer saw, so it lies in their ", term("span"), ". The server can work out what input any guess would give, and measure its distance from that span. Measured in rounding errors, a true input's distance is about 1 or less."),
    player("Position", steps.length, show, { start: Math.min(1, steps.length - 1), milliseconds: 600 }),
    el("div", { class: "columns" },
      el("div", null, el("h3", null, "Which token stood where?"),
        grid && soft(`The first block's input depends only on a token and its position. A dot marks a pair in the span, which fills ${grid.rank} of ${grid.width} dimensions.`), table,
        grid && soft("Where a token comes at several positions, pairs that never came can pass too. The second test removes them.")),
      el("div", null, el("h3", null, "Which sentence does it continue?"),
        soft("The second block's input depends on all the tokens before. Each candidate is tried after each beginning. The small figure is its distance."),
        growth, el("h3", null, "The result"), pairsTable(frame))),
  ];
});

function noiseLesson(level, frame) {
  if (level.epsilon <= 20) {
    return `Only here does ε promise something, against every attack: adding or removing one sentence changes the chance of any outcome by at most a factor of e^ε = ${Math.exp(level.epsilon).toLocaleString("en", { maximumSignificantDigits: 2 })}, plus δ. The noise also harms the model, which real training offsets with far larger batches.`;
  }
  if (readCount(frame)[0]) return "The sentences still come back. Add more noise.";
  return `This attack reads no whole sentence, but ε = ${level.label} promises next to nothing, and a better attack may succeed. A failed attack is far from a guarantee.`;
}

function noiseStep() {
  const { levels, delta } = state.overview;
  const [result, chart, epsilon] = [resultBox(), el("div"), el("output")];
  const frames = () => new Map(levels.map((_, n) => [n, cached(`noise/${n}`)]));
  const figure = (name, value) => el("div", null, el("dt", null, name), el("dd", null, value));
  const show = (index) => {
    const level = levels[(slider.value = state.level = index)];
    epsilon.textContent = `${level.noise.toPrecision(2)}, so ε = ${level.label}`;
    slider.setAttribute("aria-valuetext", epsilon.textContent);
    fill(chart, noiseChart(levels, frames(), index));
    return load(`noise/${index}`, result, (frame) => {
      fill(chart, noiseChart(levels, frames(), index), updatePicture(frame.picture));
      return [
        el("dl", { class: "figures" },
          figure("Sentences read", readCount(frame).join(" of ")),
          figure("Token F1 (blind guess)", `${frame.token_f1[0].toFixed(2)} (${frame.token_f1[1].toFixed(2)})`),
          figure("Perplexity", frame.perplexity.map(whole).join(" → "))),
        pairsTable(frame),
        p("Tokens found: ", frame.tokens.length ? frame.tokens.map((token) => token.trim()).join(" · ") : term("none")),
        lesson(noiseLesson(level, frame)),
        soft(`Token F1 is 1 if exactly the right tokens are named. Perplexity is how many tokens the model hesitates between on other messages, before and after the round: lower is better. ε is for one sentence in this one step, at δ = ${delta}. The noise is secret, and new for each setting.`),
      ];
    });
  };
  const slider = el("input", { type: "range", min: 0, max: levels.length - 1, "aria-label": "Noise",
    oninput: () => show(+slider.value) });
  const sweep = async () => {
    for (const index of levels.keys()) if (!(await show(index))) break;
  };
  show(state.level);
  return [
    p(term("DP-SGD"), " shortens each sentence's gradient to a fixed length, and adds random noise. That bounds what anyone can learn, by a number ε: the smaller, the stronger. Here the server attacks client 0."),
    el("div", { class: "controls" }, el("label", { class: "slider" }, slider, el("b", { class: "reading" }, "Noise ", epsilon)),
      !OFFLINE && el("button", { onclick: sweep }, "Try every level")),
    el("div", { class: "columns" }, chart, result),
  ];
}

function maskStory({ added, removed }, dropout) {
  if (added !== null) {
    const cancelled = removed.length ? " A pair's mask cancels once both of its clients are in." : "";
    return `Client ${added}'s upload is added.${cancelled} Any mask that is left makes the total pure noise.`;
  }
  const rebuilt = dropout === null ? "" : ` Client ${dropout} never uploaded, so the masks of its pairs are rebuilt in the same way.`;
  return `The clients hold shares of each other's secrets, and now hand over enough to remove each one's own mask.${rebuilt}`;
}

function masksStep() {
  const result = resultBox();
  const name = (mask) => (mask.length === 1 ? `${mask[0]}'s own` : `pair ${mask.join("–")}`);
  const show = () => load(`masks/1/${state.dropout ? "dropout" : "everyone"}`, result, ({ stages, dropout }) => {
    const box = el("div", { class: "columns" });
    const draw = (index) => {
      const stage = stages[index];
      fill(box, el("div", null, el("h3", null, "The server's running total"), updatePicture(stage.picture)),
        el("div", null, el("h3", null, `Stage ${index + 1} of ${stages.length}`), p(maskStory(stage, dropout)),
          el("ul", { class: "chips", "aria-label": "Masks in the total" },
            stage.masks.map((mask) => el("li", null, name(mask))),
            stage.removed.map((mask) => el("li", { class: "gone" }, `${name(mask)}, gone`))),
          pairsTable(stage),
          stage.added === null && lesson("The server never saw one client's update. But a sum of updates is just the update of a larger batch: masks hide who wrote what, and not what was written.")));
    };
    return [player("Stage", stages.length, draw, { start: 0, milliseconds: 2000 }), box];
  });
  show();
  return [
    p("With ", term("secure aggregation"), ", each pair of clients agrees on a random mask, which one adds to its update and the other subtracts. Each also adds a mask of its own. The server should learn only the sum."),
    el("label", null, el("input", { type: "checkbox", checked: state.dropout,
      onchange: (event) => { state.dropout = event.target.checked; show(); } }), "Client 2 drops out before it uploads"),
    result,
  ];
}
