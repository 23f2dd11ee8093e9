// Step 6: what leaked, what stopped it, and at what cost.

const TONES = { leaked: "leak", bounded: "bounded", unknown: "unknown" };

const recapCard = (tone, label, headline, ...sentences) => el("section", { class: `card ${tone}` },
  el("h3", { class: "label" }, label), headline && el("p", { class: "headline" }, headline), bounded(label, present(sentences).map((text) => p(text))));

function recapStep() {
  say({
    title: "What did we learn?",
    lead: "Keeping text on the device is not yet privacy. A failed attack shows only that this attack failed, and only an ε bounds every attack.",
    question: "You run a keyboard app with a million users. Which defenses do you turn on, and what do you promise them?",
  });
  (isRecorded() ? recordedRecap : typedRecap)();
}

function typedRecap() {
  const stop = session.overview.levels.findIndex(({ bounds }) => bounds);
  load(["round/1", "masks/1/everyone", `noise/${stop}`, "noise/0"], ({ clients }, { stages }, noisy, faint) => {
    const [none, masks] = [{ pairs: clients.flatMap(({ pairs }) => pairs) }, stages.at(-1)];
    function card(frame, label, tone, ...sentences) {
      const { exact, records } = tally(frame.pairs);
      const example = frame.pairs.find((pair) => pair.exact);
      return recapCard(tone ?? outcome(frame, {}).tone, label, `${exact} of ${count(records, "sentence")} read`,
        example ? el("bdi", null, el("mark", null, shortened(plain(example.guess), 60))) : term("nothing"), sentences);
    }
    fill(figure, div("columns recap result",
      card(none, "No defense", null, "An update's rows can name the words, and its span can put them in order.", "It costs nothing, and protects nothing."),
      card(masks, "Masks", null, "Each upload alone is noise, so the server cannot tell who wrote what. Their sum is an update like any other.", "They cost a few more messages."),
      card(noisy, `Noise, for client ${noisy.client}`, "bounded", `At ε = ${session.overview.levels[stop].label} for each sentence, the bound holds against every attack.`,
        `It costs quality: perplexity is ${whole(noisy.perplexity[1])}, beside ${whole(faint.perplexity[1])} with hardly any noise.`)));
    say({ title: tally(masks.pairs).exact ? "Masks hide who wrote it. Only noise bounds what leaks" : "Only noise bounds what leaks", tone: "bounded",
      lesson: ["To see a longer training that keeps both the privacy and the model, run ", el("code", null, "fedsim demo"), "."] });
  });
}

function recordedRecap() {
  const { result, headline, card, defense } = session.overview;
  fill(figure, div("columns recap", recapCard(TONES[result], "What was read", headline, card.read),
    recapCard(result === "bounded" ? "bounded" : "unknown", "The defense", defense, card.defense), recapCard("partial", "The model, and its cost", null, card.cost)));
  say({ title: { leaked: "This run leaked", bounded: "This run's leak is bounded", unknown: "We do not know whether this run leaks" }[result] });
  session.onOverview = recordedRecap;
}
