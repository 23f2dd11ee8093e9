// Moving between the steps, and following a run that is still going on.

const STEPS = [
  { id: "round", name: "One round", draw: roundStep },
  { id: "words", name: "The words", draw: wordsStep },
  { id: "sentences", name: "The sentences", draw: sentencesStep },
  { id: "noise", name: "Noise", draw: noiseStep, wholeRun: true },
  { id: "masks", name: "Masks", draw: masksStep },
  { id: "recap", name: "Recap", draw: recapStep, wholeRun: true },
];
const ENDINGS = {
  running: "still running",
  stopped: "stopped before its end. To go on, use --resume",
  completed: "finished",
  failed: "failed",
};

// Steps share their settings, so a link is completed when it is followed.
const link = (step, attributes, ...text) => el("a", { ...attributes, href: `#${step.id}`,
  onclick: ({ currentTarget }) => { currentTarget.href = `#${step.id}?${settings()}`.replace(/\?$/, ""); } }, text);

function drawStep() {
  const place = Math.max(0, STEPS.findIndex(({ id }) => id === stepId()));
  if (stepId() !== STEPS[place].id) history.replaceState(null, "", `#${STEPS[place].id}`);
  const focused = document.activeElement.id;
  setWanted(null);
  session.onOverview = null;
  for (const id of ["tools", "figure", "lesson"]) fill(byId(id));
  fill(byId("steps"), STEPS.map((step, n) =>
    link(step, { id: `step-${step.id}`, "aria-current": n === place && "step" }, el("b", null, n + 1), ` ${step.name}`)));
  fill(byId("turn"), place > 0 && link(STEPS[place - 1], { id: "back" }, "← Back"), STEPS[place + 1] && link(STEPS[place + 1], { id: "next" }, "Next →"));
  document.title = `${STEPS[place].name}: what does an update give away?`;
  if (!session.overview.rounds.length) {
    session.onOverview = drawStep;
    return say({ title: "No round has finished yet" });
  }
  if (isRecorded() && !STEPS[place].wholeRun) {
    byId("tools").append(menu("round-menu", "Round", [], null, (number) => { remember("round", number); drawStep(); }));
    describeRun();
  }
  STEPS[place].draw();
  if (["back", "next"].includes(focused)) scrollTo(0, 0);
  byId(["back", "next"].includes(focused) ? "title" : focused)?.focus();
}

// Changes only what a new round changes, so that the slider, the scroll and the focus stay.
function describeRun() {
  const { name, defense, status, error, rounds } = session.overview;
  byId("run").textContent = `${name}: ${defense}, ${ENDINGS[status]}. ${shortened(error, 160)}`;
  const choices = byId("round-menu");
  choices?.append(...rounds.slice(choices.length).map(({ number }) =>
    el("option", { value: number, selected: number === currentRound().number }, `Round ${number}`)));
}

async function watch() {
  try {
    if (session.wanted || isRecorded()) {
      const { doing, version } = await (await fetch("progress")).json();
      if (session.wanted && doing) byId("status").textContent = `${doing}…`;
      if (isRecorded() && version !== session.overview.version) {
        session.overview = await request(requestFor("overview"));
        describeRun();
        session.onOverview?.();
      }
    }
  } catch {
    if (isRecorded()) byId("run").textContent = "The run cannot be reached now, so this may be out of date.";
    session.overview.version = null;
  }
  setTimeout(watch, session.wanted ? 300 : 1000);
}

load("overview", (overview) => {
  session.overview = overview;
  if (isRecorded()) describeRun();
  else session.typed = (!OFFLINE && JSON.parse(sessionStorage.getItem(location.pathname))) || structuredClone(overview.sentences);
  addEventListener("hashchange", drawStep);
  drawStep();
  if (!OFFLINE) watch();
});
