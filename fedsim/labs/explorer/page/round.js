// Step 1: the weights go out, the updates come back, and the server reads them.

const CLIENTS_AT_ONCE = 3;

const wire = (direction, ...label) =>
  div(`wire ${direction}`, div("track", div("packet")), el("span", { class: "small" }, label));

// Each of `clients` has what stands on its `device`, its `update`'s label, and what was `read`.
function roundDiagram(clients, serverTitle) {
  return el("div", { class: "round", style: `--clients: ${clients.length}` },
    el("p", { class: "label devices" }, "On each client's own device"),
    div("server", el("p", { class: "label" }, serverTitle)),
    clients.map(({ device, update, read }, row) => el("div", { class: "exchange", style: `--row: ${row + 2}` },
      div("device", device), div("wires", wire("out", "weights"), wire("back", update)), div("read result", read))));
}

const ROUND_TITLES = {
  read: "Only numbers were sent, and the text came back",
  partly: "Only numbers were sent, and parts of the text came back",
  unread: "Numbers were sent, and no sentence came back",
  unknown: "The weights go out, and updates come back",
};

function roundStep() {
  say({
    title: ROUND_TITLES.unknown,
    lead: ["In ", term("federated learning"), ", text stays on its owner's device. The server sends out the weights of a language model. Each client trains them on its own text, and sends back only the change: the ", term("update"), "."],
    question: "No text leaves a device. What do you think the server can find out from the numbers alone?",
  });
  (isRecorded() ? recordedRound : typedRound)();
}

function typedRound() {
  const clients = session.typed.map((lines, client) => ({
    device: [el("label", { for: `client-${client}` }, `Client ${client} trains on`),
      el("textarea", { id: `client-${client}`, rows: 3, dir: "auto", readonly: OFFLINE !== null, spellcheck: "false",
        oninput: ({ target }) => edit(client, target.value) }, lines.join("\n"))],
    update: el("span", null, "update"),
    read: bounded(`Read from client ${client}`, el("p", { class: "hidden-answer" }, "?")),
  }));
  const diagram = roundDiagram(clients, "At the server");
  let sent = null;

  function edit(client, text) {
    session.typed[client] = text.split("\n");
    sessionStorage.setItem(location.pathname, JSON.stringify(session.typed));
    setWanted(null);
    markStale();
  }
  function markStale() {
    const stale = sent !== null && sent !== requestFor("round/1");
    for (const { read } of clients) read.inert = stale;
    diagram.classList.toggle("stale", stale);
    remember("sent", sent !== null && !stale);
    if (stale) say({ title: ROUND_TITLES.unknown, lesson: "The text has changed. Send it again.", tone: "unknown" });
    else if (sent) conclude(known("round/1"));
  }
  function conclude(frame) {
    const { title, told, tone, kind } = outcome({ pairs: frame.clients.flatMap(({ pairs }) => pairs) }, ROUND_TITLES);
    say({ title, tone, lesson: `Each client sent ${whole(frame.weights)} numbers, and no text. ${told}${kind === "read" ? " The next two steps show how." : ""}` });
  }
  async function send() {
    diagram.classList.remove("sent");
    await load("round/1", (frame) => {
      sent = requestFor("round/1");
      for (const { client, numbers, pairs } of frame.clients) {
        fill(clients[client].update, "update", el("code", null, ": ", numbers.map((value) => value.toFixed(5)).join(" "), " …"));
        fill(clients[client].read, guesses(pairs));
      }
      diagram.getBoundingClientRect(); // so that the packets travel again
      diagram.classList.add("sent");
      markStale();
    });
  }

  fill(figure, diagram, div("controls", el("button", { id: "send", class: "primary", onclick: send }, "Train and send"),
    soft(OFFLINE ? "This file holds results that were computed ahead. To type your own, run fedsim explore."
      : `Type your own, in any language: one sentence a line, at most ${session.overview.most_sentences} for a client.`)));
  if (setting("sent") === "true") send();
}

function recordedRound() {
  load(`round/${currentRound().number}`, ({ cohort, clients, bytes, aborted, secure }) => {
    const pages = Math.ceil(clients.length / CLIENTS_AT_ONCE);
    const some = (page) => clients.slice(page * CLIENTS_AT_ONCE, (page + 1) * CLIENTS_AT_ONCE);
    function show(page) {
      const diagram = roundDiagram(some(page).map(({ client, pairs, dropped, attacked }) => ({
        device: [el("b", null, `Client ${client} trained on`),
          bounded(`Client ${client}'s text`, truths(pairs).length ? truths(pairs) : soft("Its text is not at hand."))],
        update: dropped ? `it dropped out: ${dropped}` : secure ? "masked update" : "update",
        read: bounded(`Read from client ${client}`, attacked && !dropped ? guesses(pairs) : soft("No attack looked for its sentences.")),
      })), secure ? "At the server: read from the sum, which hides whose they are" : "At the server");
      diagram.classList.add("sent");
      fill(figure, diagram);
    }
    const names = (page) => some(page).map(({ client }) => client).join(", ");
    if (pages > 1) {
      byId("tools").append(menu("clients", "Clients", Array.from({ length: pages }, (_, page) => [page, `Clients ${names(page)}`]),
        index("page", pages, 0), (page) => { remember("page", page); show(+page); }));
    }
    show(index("page", pages, 0));
    const attacked = clients.filter((client) => client.attacked);
    const { title, told, tone } = outcome({ pairs: attacked.flatMap(({ pairs }) => pairs), attacked: attacked.length > 0 }, ROUND_TITLES);
    say({ title, tone, lesson: [
      `${count(cohort, "client")} took part, and sent ${(bytes / 1e6).toFixed(1)} MB of numbers. `,
      cohort > clients.length && `The first ${clients.length} are shown. `, aborted ? `The round was aborted: ${aborted}.` : told] });
  });
}
