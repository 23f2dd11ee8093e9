// The steps that differ for a run folder, where nothing can be typed or tuned.

function runControls() {
  const { title, status, error, rounds } = state.overview;
  const select = el("select", { id: "round", onchange: () => { state.round = +select.value; draw("round"); } },
    rounds.map(({ number }) => el("option", { value: number, selected: number === state.round }, `Round ${number}`)));
  const ending = { running: "It has not finished. New rounds appear here.", failed: `It failed. ${error}` };
  select.setAttribute("aria-label", "Round");
  return el("div", { class: "controls" }, el("b", null, title), rounds.length > 0 && select, ending[status]);
}

function recordedRoundStep() {
  const result = resultBox();
  load(`round/${state.round}`, result, ({ cohort, clients, bytes, aborted }) => [
    el("div", { class: "party server" }, el("b", null, "The server"),
      ` sent its weights to ${cohort} of the clients, and got ${(bytes / 1e6).toFixed(1)} MB of numbers back.`,
      aborted && p(`The round was aborted: ${aborted}.`)),
    el("div", { class: "clients" }, clients.map(({ client, texts, dropped }) => el("div", null,
      el("p", { class: "arrow" }, dropped ? `↓ it dropped out: ${dropped}` : "↓ weights   ↑ update"),
      el("div", { class: "party" }, el("h3", null, `Client ${client} trained on`),
        texts.length ? texts.slice(0, 8).map((text) => el("p", { dir: "auto" }, text)) : soft("Its text is not shown."),
        texts.length > 8 && soft(`and ${texts.length - 8} more`))))),
    cohort > clients.length && soft(`Only the first ${clients.length} clients are shown.`),
  ]);
  return result;
}

function recordedNoiseStep() {
  const { rounds, metrics, verdict: [result, headline, ...details] } = state.overview;
  const row = (tag, cells) => el("tr", null, cells.map((cell) => el(tag, null, cell)));
  return [
    lesson(el("b", null, `${result.toUpperCase()}. ${headline} `), details.join(" ")),
    scrolling("Scores by round", el("table", { class: "rows" },
      row("th", ["Round", "ε", ...metrics.map((metric) => metric.label)]),
      rounds.map((round) => row("td", [round.number, round.epsilon, round.utility, ...round.scores])))),
    soft("Scores are the strongest attack's, with a blind guess's in brackets. ε bounds every attack: the smaller, the stronger."),
    metrics.map(({ label, meaning }) => meaning && soft(el("b", null, label), ` ${meaning}`)),
  ];
}

function recordedMasksStep() {
  const result = resultBox();
  load(`masks/${state.round}`, result, ({ stages }) => {
    if (!stages.length) return p("This round has no secure sum. To add one, run with --set defenses=secure_aggregation.");
    const box = el("div", { class: "columns" });
    const show = (index) => fill(box,
      stages[index].picture ? updatePicture(stages[index].picture) : p(stages[index].why_no_picture),
      el("div", null, pairsTable(stages[index])));
    const label = ({ target }) => (target === "sum" ? "The sum" : `Client ${target}'s masked upload`);
    show(0);
    return [
      p("Each upload is hidden by masks that cancel in the sum. The sum itself is not hidden."),
      choice("What the server sees", stages.map((stage, index) => [index, label(stage)]), 0, show), box,
    ];
  });
  return result;
}
