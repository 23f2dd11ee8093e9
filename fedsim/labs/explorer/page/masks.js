// Step 5: masks that cancel in pairs, and the sum that remains.

const MOST_TILED = 4; // clients. More have too many pairs to draw

// A row of tiles for each client's upload, and one for their total. A pair's mask has a column.
function maskTiles(clients, { inside, unmasked }) {
  const pairs = clients.flatMap((a, n) => clients.slice(n + 1).map((b) => [a, b]));
  const [width, rowHeight] = [392 / (pairs.length + 2), 264 / (clients.length + 1)];
  const tile = (column, style, text, gone) => el("g", { class: `tile ${style}${gone ? " gone" : ""}`, transform: `translate(${84 + width * column} 0)` },
    el("rect", { width: width - 8, height: rowHeight - 12, rx: 7 }), words((width - 8) / 2, rowHeight / 2, text));
  const row = (place, name, classes, ...tiles) =>
    el("g", { class: classes, transform: `translate(0 ${28 + rowHeight * place + (place === clients.length ? 14 : 0)})` }, words(0, rowHeight / 2, name, "start"), tiles);
  const added = (pair) => pair.filter((client) => inside.includes(client));
  const maskOf = (n, client) => `${client === pairs[n][0] ? "+" : "−"}${"ABCDEF"[n]}`;
  const uploads = clients.map((client, place) => {
    const sent = inside.includes(client);
    return row(place, `Client ${client}`, sent ? null : "absent", tile(0, "update", "update"), tile(1, "own", "own", sent && unmasked),
      pairs.map((pair, n) => pair.includes(client) && tile(2 + n, `pair-${n}`, maskOf(n, client), sent && (unmasked || added(pair).length === 2))));
  });
  const left = pairs.map((pair, n) => added(pair).length === 1 && !unmasked && tile(2 + n, `pair-${n}`, maskOf(n, added(pair)[0])));
  const rule = 28 + rowHeight * clients.length;
  return drawing(470, 300, `Masks left in the total: ${unmasked ? "none" : `each client's own, and ${left.filter(Boolean).length} of pairs`}`,
    words(84 + 1.5 * width - 4, 16, "its mask", "middle", "note"),
    pairs.map((pair, n) => words(84 + (2.5 + n) * width - 4, 16, pair.join(" & "), "middle", "note")),
    uploads, el("line", { class: "cursor", x1: 0, x2: 470, y1: rule, y2: rule }),
    row(clients.length, "Total", "total", tile(0, "update", inside.length > 1 ? "sum" : "update"), !unmasked && tile(1, "own", "own"), left));
}

function maskStory(clients, stage) {
  const { inside, unmasked } = stage;
  const { kind, told, tone } = outcome(stage, {});
  const leaks = kind === "read" || kind === "partly";
  if (!unmasked) {
    const what = inside.length > 1 ? `With client ${inside.at(-1)}'s upload added, the masks that it shares with the earlier ones cancel.` : `This is client ${inside[0]}'s upload alone.`;
    return { title: leaks ? "A masked upload gave text away" : "A masked upload is pure noise", tone, lesson: `${what} Any mask that is left hides everything. ${told}` };
  }
  const missing = clients.length - inside.length;
  const how = `The clients hand over shares of each other's secrets, enough to remove their own masks${missing ? ", and those that a missing client would have cancelled" : ""}.`;
  return leaks
    ? { title: "The masks cancel, and the sum leaks", tone, lesson: `${how} ${told} A sum is just the update of a larger batch: masks hide who wrote what, and not what was written.` }
    : { title: "The masks cancel, and the sum remains", tone, lesson: `${how} ${told} But nothing in the masks protects the sum itself.` };
}

function masksStep() {
  say({
    title: "What do masks hide?",
    lead: ["With ", term("secure aggregation"), ", each pair of clients agrees on a random mask, which one adds to its update and the other subtracts. Each also adds a mask of its own. The server should learn only the sum."],
    question: "The server never sees one client's update. Whom does that protect, and from what?",
  });
  const who = () => (setting("dropout") === "true" ? "/dropout" : "/everyone");
  const show = () => load(`masks/${currentRound().number}${isRecorded() ? "" : who()}`, drawMasks);
  if (!isRecorded()) {
    byId("tools").append(el("label", null, el("input", { type: "checkbox", checked: who() === "/dropout",
      onchange: ({ target }) => { remember("dropout", target.checked); show(); } }), "Client 2 drops out"));
  }
  show();
}

function drawMasks({ clients, stages, secure, pairwise = true }) {
  if (!stages.length) {
    return say({ tone: "unknown", ...(secure ? { title: "This round gave no sum", lesson: "Too few clients finished it, so the server got nothing to unmask." }
      : { title: "This run has no masks", lesson: "The server gets each client's update by itself. To add masks, run with --set defenses=secure_aggregation." }) });
  }
  const box = div("columns masks result");
  const tiled = clients.length <= MOST_TILED ? clients : null;
  function show(place) {
    const stage = stages[place];
    const name = stage.unmasked ? "The sum, unmasked" : stage.inside.length > 1 ? `Uploads ${stage.inside.join(" + ")}` : `Client ${stage.inside[0]}'s upload`;
    remember("stage", place);
    fill(box, pairwise && tiled && panel("The masks", maskTiles(tiled, stage)),
      div(null, panel("What the server sees", stage.picture ? updatePicture(stage) : p(stage.why_not)),
        panel("What it reads", bounded("The server's guesses", stage.attacked === false ? soft(stage.note) : guesses(stage.pairs)))));
    say(maskStory(clients, stage));
    return name;
  }
  fill(figure, player("Stage", stages.length, show, { start: index("stage", stages.length, 0), milliseconds: 2500 }), box);
}
