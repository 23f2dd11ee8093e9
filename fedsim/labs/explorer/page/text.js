// Private text and recovered text, and pointing at a word.

const plain = (pieces) => pieces.map(([text]) => text).join("");
// A wrong guess can have bytes that spell no letter.
const marked = (pieces) => pieces.map(([text, read]) => (read ? el("mark", null, text) : text.replace(/\ufffd+/g, "…")));
const line = (...children) => el("p", { class: "text", dir: "auto" }, ...children);
const whose = (target) => (target === "sum" ? "The sum" : `Client ${target}`);

// How many records there were, how many came back whole or in part, and how many guesses it took.
function tally(pairs) {
  const number = (test) => pairs.filter(test).length;
  return {
    records: number((pair) => pair.truth.length),
    exact: number((pair) => pair.exact),
    guesses: number((pair) => pair.guess.length),
    // A wrong guess shares a word or two with some record by chance.
    partly: number((pair) => !pair.exact && pair.guess.some(([text, read]) => read && text.split(" ").length > 2)),
  };
}

// A result in words, with its tone. `titles` has one for each thing that can happen.
function outcome({ pairs, attacked = true }, titles) {
  const { records, exact, guesses, partly } = tally(pairs);
  const [kind, tone, told] =
    !attacked ? ["unknown", "unknown", "No attack looked for sentences here."]
    : exact ? ["read", "leak", `The server read ${exact} of ${count(records, "sentence")} word for word.`]
    : partly ? ["partly", "partial", `The server read parts of ${count(partly, "sentence")}, and none whole.`]
    : guesses && !records ? ["unknown", "unknown", `The server guessed ${count(guesses, "sentence")}. The private text is not at hand to check them.`]
    : ["unread", "unknown", "The server read no sentence."];
  return { kind, tone, told, title: titles[kind] };
}

function guesses(pairs) {
  const read = pairs.filter((pair) => pair.guess.length);
  const unread = pairs.length - read.length;
  return [
    read.map((pair) => line(marked(pair.guess))),
    unread > 0 && el("p", { class: "soft" }, term(read.length ? `and nothing of ${count(unread, "other")}` : "nothing")),
  ];
}

const truths = (pairs) => pairs.filter((pair) => pair.truth.length).map((pair) => line(plain(pair.truth)));

function attackNote({ note, out_of_time }) {
  return soft(out_of_time ? "The search ran out of time. With more, it may read more." : note);
}

// A record, token by token. `classOf` gets each piece's tokens, and the position of its first.
function tokenized(pieces, classOf) {
  let position = 0;
  return pieces.map(([text, tokens]) => el("span",
    { "data-tokens": tokens.join(" "), class: classOf(tokens, (position += tokens.length) - tokens.length) }, text));
}

// Tokens in the order of the alphabet, which is all the order that the server has for them.
function bag(label, tokens, labels) {
  const sorted = tokens.toSorted((a, b) => labels[a].localeCompare(labels[b]));
  return div("bag", bounded(label, tokens.length ? el("ul", { class: "chips" },
    sorted.map((token) => el("li", { class: "kept", "data-tokens": token }, labels[token]))) : el("p", { class: "soft" }, term("none"))));
}

// Pointing at a token lights it everywhere. A letter of several tokens lights each one's row.
function light({ target }) {
  const tokensOf = (node) => node?.dataset.tokens.split(" ") ?? [];
  const within = (some, all) => some.length > 0 && some.every((token) => all.includes(token));
  const pointed = tokensOf(target.closest("[data-tokens]"));
  for (const node of figure.querySelectorAll("[data-tokens]")) {
    node.classList.toggle("lit", within(pointed, tokensOf(node)) || within(tokensOf(node), pointed));
  }
}
document.addEventListener("pointerover", light);
