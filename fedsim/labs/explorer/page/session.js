// Where the person is, and getting the frames for that. A step's place is in the address, as in
// #noise?level=3, and typed text never is.

const OFFLINE = JSON.parse(byId("frames").textContent);
const session = {
  overview: null,
  typed: null, // each client's lines, as they stand in the boxes
  wanted: null, // the load that the person is waiting for
  onOverview: null, // the open step's way to take in a new round
};
const [main, figure] = [document.querySelector("main"), byId("figure")];
const [asked, arrived] = [new Map(), new Map()];

const isRecorded = () => session.overview.kind === "recorded";
const stepId = () => location.hash.slice(1).split("?")[0];
const settings = () => new URLSearchParams(location.hash.split("?")[1]);
const setting = (name, usual) => settings().get(name) ?? usual;
const index = (name, stops, usual) =>
  Math.max(0, Math.min(stops - 1, Number.parseInt(setting(name)) + 1 ? Number.parseInt(setting(name)) : usual));

// Changes the address without a new entry in the history, which is for steps.
function remember(name, value) {
  const changed = settings();
  changed.set(name, value);
  history.replaceState(null, "", `#${stepId()}?${changed}`);
}

function currentRound() {
  const { rounds } = session.overview;
  return rounds.find(({ number }) => `${number}` === setting("round")) ?? rounds[0];
}

function currentTarget() {
  const { targets } = currentRound();
  return targets.find((target) => `${target}` === setting("client")) ?? targets[0];
}

const requestFor = (key) =>
  JSON.stringify({ key, sentences: session.typed?.map((lines) => lines.map((line) => line.toWellFormed())) });
const known = (key) => (OFFLINE ? OFFLINE[key] : arrived.get(requestFor(key)));

async function request(body) {
  const reply = await fetch("frame", { method: "POST", body }).catch(() => {
    throw new Error("fedsim explore has stopped. Start it again, and open the address that it prints.");
  });
  const answer = await reply.json().catch(() => ({ error: "That failed. The terminal says why." }));
  if (!reply.ok) throw new Error(answer.error);
  return answer;
}

// The server drops what it is doing for each request, so one that is under way is not sent again.
async function getFrame(key) {
  const body = requestFor(key);
  if (known(key)) return known(key);
  if (!asked.has(body)) {
    asked.clear();
    const answer = request(body).finally(() => asked.get(body) === answer && asked.delete(body));
    asked.set(body, answer);
  }
  const frame = await asked.get(body);
  arrived.set(body, frame);
  return frame;
}

function setWanted(load) {
  session.wanted = load;
  main.setAttribute("aria-busy", load !== null);
  byId("status").textContent = load ? "Working…" : "";
  byId("error").textContent = "";
}

// Calls `draw` with some frames, unless something newer is asked for first. Says whether it did.
async function load(keys, draw) {
  const mine = {};
  const frames = [];
  setWanted(mine);
  try {
    for (const key of [keys].flat()) {
      frames.push(await getFrame(key));
      if (session.wanted !== mine) return false;
    }
  } catch (error) {
    if (session.wanted === mine) {
      setWanted(null);
      byId("error").textContent = error.message;
    }
    return false;
  }
  setWanted(null);
  draw(...frames);
  return true;
}

// Sets the words around the figure. A title and a lesson state a result, so they come with it.
function say({ title, lead, lesson, tone, question }) {
  if (title) byId("title").textContent = title;
  if (lead) fill(byId("lead"), lead);
  if (lesson != null) fill(byId("lesson"), lesson);
  if (tone) byId("lesson").className = tone;
  if (question) fill(byId("question"), el("b", { class: "label" }, "Ask the class"), " ", question);
}
