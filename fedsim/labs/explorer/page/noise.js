// Step 4: what noise stops, what it promises, and what it costs.

// Under (ε, δ)-DP, a test's two error rates add up to at least 2 (1 − δ) / (1 + e^ε).
function promise({ epsilon, delta, label }, unit) {
  const best = 1 - (1 - delta) / (1 + Math.exp(epsilon));
  const percent = (100 * best).toLocaleString("en", { maximumFractionDigits: best > 0.99 ? 2 : 0, roundingMode: "ceil" });
  return div("promise", el("h3", null, `What ε = ${label} promises`),
    p(`Toss a coin to decide whether one ${unit} is used. `, percent === "100" ? ["An attacker may call that coin right ", el("b", null, "nearly every time"), "."]
      : ["No attacker, however clever, calls it right more than ", el("b", null, `${percent}% of the time`), ". Guessing gets 50%."]),
    soft(`ε caps how much one ${unit} can shift the odds of any outcome. δ is the slack in that cap: a chance of 1 in ${whole(1 / delta)}.`));
}

function noiseLesson(level, { pairs, found, tokens, perplexity }) {
  const { exact, records, partly } = tally(pairs);
  const gone = pairs.find((pair) => pair.truth.length && !pair.exact);
  if (exact === records) return { title: "A little noise hides nothing", tone: "leak", lesson: `${records > 1 ? "Every" : "The"} sentence still comes back. Add more noise.` };
  if (exact) return { title: "Noise hides some sentences before others", tone: "leak", lesson: [`${exact} of ${records} still came back whole, and “`, el("bdi", null, shortened(plain(gone.truth), 50)), "” did not. Add more noise."] };
  if (level.bounds) {
    const cost = perplexity[1] > perplexity[0] ? " Here the noise also makes the model worse. Real training averages it out, with far larger batches." : "";
    return { title: `At ε = ${level.label}, there is a promise${cost && ", and a price"}`, tone: "bounded", lesson: `Only now does a bound hold against every attack, known or not.${cost}` };
  }
  const words = partly || found.length > tokens.blind;
  return { title: words ? "The sentences are gone, and words still leak" : "This attack fails, and nothing is promised", tone: words ? "partial" : "unknown",
    lesson: `No sentence comes back whole. But ε = ${level.label} promises next to nothing, and a better attack may succeed.` };
}

function noiseStep() {
  say({
    title: "What does noise stop?",
    lead: [term("DP-SGD"), " shortens each record's gradient to a fixed length, and adds random noise. That bounds what anyone can learn, by a number ε: the smaller, the stronger. But the model has to learn through the same noise."],
    question: "If an attack finds nothing, why might you still want a smaller ε? Who pays for it?",
  });
  (isRecorded() ? recordedNoise : typedNoise)();
}

function typedNoise() {
  const { levels, delta } = session.overview;
  const [charts, scale, result] = [div(), div(), div("result")];
  const slider = el("input", { type: "range", id: "slider", "aria-label": "Noise", min: 0, max: levels.length - 1, oninput: () => show(+slider.value) });

  function plot() {
    const [frames, stops, current] = [levels.map((_, n) => known(`noise/${n}`)), levels.length, +slider.value];
    const series = (name, style, value) => ({ name, style, values: frames.map((frame) => frame && value(frame)) });
    // At the last stop it runs into the millions, which would flatten all the others.
    const most = 1.5 * frames.find(Boolean)?.perplexity[0];
    const cost = [series("after the round", "cost", (frame) => Math.min(frame.perplexity[1], most)), series("untrained", "blind", (frame) => frame.perplexity[0])];
    const ends = () => [extremes(cost.flatMap(({ values }) => values), compact)[0], [most, `≥ ${compact(most)}`]];
    fill(charts,
      chart({ title: "The leak", stops, current, levels: SHARES, lines: [
        series("sentences read", "first", ({ pairs }) => tally(pairs).exact / tally(pairs).records),
        series("tokens found", "second", ({ found, tokens }) => found.length / tokens.used),
        series("by a blind guess", "blind", ({ tokens }) => tokens.blind / tokens.used)] }),
      chart({ title: `The cost: perplexity${frames[current] ? ` ${whole(frames[current].perplexity[1])}` : ""}`,
        stops, current, lines: cost, levels: most ? ends() : [[1, ""]] }));
    fill(scale, ticks(levels.map(({ epsilon }) => compact(epsilon, "ceil")), current));
  }
  async function show(stop) {
    const level = levels[stop];
    remember("level", (slider.value = stop));
    slider.setAttribute("aria-valuetext", `ε = ${level.label}`);
    plot();
    const shown = await load(`noise/${stop}`, (frame) => {
      const { exact, records } = tally(frame.pairs);
      fill(result,
        panel(`Client ${frame.client}: ${frame.found.length} of ${count(frame.tokens.used, "token")} found${frame.tokens.wrong ? `, ${whole(frame.tokens.wrong)} wrongly` : ""}`,
          bag("The tokens found", frame.found, frame.labels)),
        panel(`${exact} of ${count(records, "sentence")} read`, bounded("The server's guesses", guesses(frame.pairs)), attackNote(frame)),
        promise({ ...level, delta }, "sentence"));
      say(noiseLesson(level, frame));
    });
    if (shown) fillChart();
  }
  // The other stops, for as long as the person asks for nothing else.
  async function fillChart() {
    for (const stop of levels.keys()) {
      plot();
      if (!slider.isConnected || session.wanted || !(await getFrame(`noise/${stop}`).catch(() => null))) return;
    }
    plot();
  }

  fill(figure, div("columns noise", div("plots", charts, div("axis", slider, scale),
    soft("ε of one sentence in this one step. To the right, the same secret noise is turned up. Perplexity is how many tokens the model hesitates between on other messages: lower is better.")), result));
  show(index("level", levels.length, 0));
}

function recordedNoise() {
  const { rounds, leaks, quality, claim, result, headline, card } = session.overview;
  const numbers = [0, ...rounds.map(({ number }) => number)];
  const [stops, styles] = [numbers.length, ["first", "second", "third"]];
  const cost = numbers.map((number) => quality.rounds[number]);
  const lines = leaks.slice(0, styles.length).flatMap(({ label, rounds: scores }, n) => [
    { name: label, style: styles[n], values: numbers.map((number) => scores[number]?.value) },
    { style: "blind", values: numbers.map((number) => scores[number]?.baseline) }]);
  const title = !claim ? "This run has no ε, so nothing bounds the leak"
    : result === "bounded" ? `Noise bounds the leak, at ε = ${claim.label}`
    : result === "leaked" ? "This run adds noise, and still leaks" : "This run's noise gives no bound against the server";
  say({ title, tone: TONES[result], lesson: [headline, !claim && " To add noise, run with --set defenses=dp_sgd."] });
  fill(figure, div("columns noise",
    div("plots", lines.length > 0 && chart({ title: "The leak", stops, levels: SHARES, lines }),
      cost.some((value) => value != null) && chart({ title: `The model: ${quality.label.toLowerCase()}`, stops,
        levels: extremes(cost, (value) => (value > 1 ? whole(value) : value.toFixed(2))),
        lines: [{ name: `${quality.higher_is_better ? "higher" : "lower"} is better`, style: "cost", values: cost }] }),
      div("axis", ticks(numbers)), soft("By round. Scores are the strongest attack's, and a blind guess's are dotted.")),
    div(null, panel("The defense", bounded("The defense", card.defense.map((text) => p(text)))),
      result === "bounded" && promise(claim, claim.unit))));
  session.onOverview = recordedNoise;
}
