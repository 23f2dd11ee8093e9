// Step 2: the rows of the embedding's update.

// A tick marks the tokens that were in the text, if they are given as `used`.
function updatePicture({ picture: { rows, shape }, labels }, used = []) {
  const longest = Math.max(...rows.map((row) => row.length)) || 1;
  const first = rows.filter((row) => !row.typical);
  const drawn = rows.map((row, place) => el("g",
    { transform: `translate(0 ${22 + 20 * place + (row.typical ? 22 : 0)})`, "data-tokens": row.token },
    el("rect", { class: "glow", width: 560, height: 20, rx: 4 }),
    words(124, 15, shortened(labels[row.token], 16), "end"),
    row.shades.map((shade, column) => el("rect",
      { class: "cell", x: 130 + 10 * column, y: 1, width: 9, height: 18, rx: 1.5, opacity: 0.07 + shade / 9.7 })),
    el("rect", { class: "bar", x: 460, y: 5, width: 0.8 + (78 * row.length) / longest, height: 10, rx: 2 }),
    used.includes(row.token) && words(550, 15, "✓")));
  return drawing(560, 46 + 20 * rows.length, `The update's rows for: ${first.map((row) => labels[row.token]).join(", ")}`,
    words(130, 14, `The first 32 of each row's ${whole(shape[1])} numbers`, "start", "note"), words(460, 14, "Its length", "start", "note"),
    drawn, words(130, 38 + 20 * first.length, `Typical among all ${whole(shape[0])} rows`, "start", "note"));
}

function wordsLesson(hits) {
  if (!hits) return { title: "The rows that moved most", tone: "unknown", lesson: "The private text is not at hand, so we cannot say whether these are its words." };
  const told = `${hits.count} of the ${hits.of} longest rows belong to tokens of the private text. A blind pick would get ${hits.blind.toFixed(1)}.`;
  if (!hits.sure) return { title: "These rows do not name the words", tone: "unknown", lesson: `${told} So this test finds nothing here, which does not show that another would fail.` };
  return { title: `The update names ${hits.count === hits.of ? "the" : "some of the"} words`, tone: "leak", lesson: `${told} So the update gives away words. It takes one more idea to put them in order.` };
}

// A step about one upload, with a menu to choose whose.
function aboutUpload(kind, draw) {
  const { number, targets } = currentRound();
  if (!targets.length) return say({ lesson: "No update counted in this round.", tone: "unknown" });
  const show = () => load(`${kind}/${number}/${currentTarget()}`, draw);
  byId("tools").append(menu("client", "Whose update", targets.map((target) => [target, whose(target)]), currentTarget(),
    (target) => { remember("client", target); show(); }));
  show();
}

function wordsStep() {
  say({
    title: "Which words were used?",
    lead: ["The model cuts text into ", term("tokens"), ": words, or parts of words. Its first layer, the ", term("embedding"), ", has a row of numbers for each token. Training moves a row far only if its token was used, so the server sorts the update's rows by their length."],
    question: "Suppose you got only these words, in no order. What could you still tell about the writer?",
  });
  aboutUpload("update", (frame) => {
    if (!frame.picture) {
      fill(figure);
      return say({ title: "There are no rows to show", lesson: frame.why_not, tone: "unknown" });
    }
    const among = (tokens) => (tokens.every((token) => frame.used.includes(token)) ? "token found" : "token");
    fill(figure, div("columns words result",
      panel("What the server sees", updatePicture(frame, frame.used)),
      div(null, frame.texts.length > 0 && panel("The private text, token by token",
        bounded("The private text", frame.texts.map((text) => line(tokenized(text, among)))),
        soft("Marked tokens are among the rows shown, where they have a ✓. Point at one to find its row.")),
      frame.hits?.sure && frame.used.length > 0 && panel("What those rows give the server: words, in no order", bag("The words", frame.used, frame.labels)))));
    say(wordsLesson(frame.hits));
  });
}
