// The chosen episode's transcript, beside its partner if it is a held-out problem.
// A token is [text, ...numbers], with one number or null for each of NUMERIC_MODES.

const NUMERIC_MODES = Object.keys(data.modes).slice(1);
const reader = { shown: "", style: "" }; // These identify what was last drawn.

// Computes the same colour as shade() in colours.py.
function shade(number, scale) {
  const { zero, low, high } = data.colours, fraction = Math.min(Math.abs(number) / scale, 1);
  return `rgb(${zero.map((channel, i) => Math.round(channel + fraction * ((number > 0 ? high : low)[i] - channel)))})`;
}
const span = (colour, text, attributes = {}) =>
  html("span", { ...attributes, class: `${attributes.class ?? ""} ${colour ? "shaded" : ""}`, style: colour ? `background:${colour}` : "" }, text);

const numberOf = (token) => (state.colour === "source" ? null : token[NUMERIC_MODES.indexOf(state.colour) + 1]);
const numbersOf = (episode) =>
  episode.blocks.flatMap(([, content]) => (Array.isArray(content) ? content.map(numberOf) : [])).filter((number) => number !== null);

function legend(episode, scale) {
  const mode = data.modes[state.colour];
  if (state.colour === "source") {
    const sources = Object.entries(data.colours.sources)
      .filter(([name]) => name !== "character" || episode.blocks.some(([label]) => label === name))
      .map(([name, colour]) => span(colour, name));
    return [span(null, "prompt"), sources, " Only model tokens are trained."];
  }
  if (!numbersOf(episode).length) return `No ${mode.title} in this episode, because ${mode.missing_reason}.`;
  const numbers = [-1, -0.5, 0, 0.5, 1].slice(0, mode.high_label ? 5 : 3).map((fraction) => fraction * scale);
  return [`${mode.low_label} `, numbers.map((number) => span(shade(number, scale), formatNumber(number, 3))), ` ${mode.high_label}`];
}

function tokenSpan(token, scale) {
  const number = numberOf(token);
  const colour = state.colour === "source" ? data.colours.sources.model : number !== null && shade(number, scale);
  return Object.assign(span(colour, token[0].replaceAll("\n", "↵\n"), { class: "token searched" }), { token });
}

// Returns a text with each picture before its label. A model's own text never comes here.
const illustrated = (text) =>
  text.split(/(\[picture [^\]]*\])/).flatMap((part) => (Object.hasOwn(run().pictures, part) ? [html("img", { src: run().pictures[part], alt: part }), part] : part));

function block([label, content, shared], scale) {
  const prompt = run().prompts[shared], colour = state.colour === "source" && data.colours.sources[label];
  const fold = prompt ? html("details", {}, html("summary", {}, counted(prompt.split("\n").length - 1, "shared line")), illustrated(prompt)) : "";
  const notModel = ["prompt", "tool", "forced", "character"].includes(label) ? "not-model" : "";
  const rule = ["context", "reward"].includes(label) ? "rule" : "";
  const body = Array.isArray(content)
    ? content.map((token) => tokenSpan(token, scale))
    : span(colour, illustrated(content.replace(/^\n+|\n+$/g, "")), { class: "searched" });
  return [html("div", { class: `label ${rule}` }, label), html("div", { class: `text ${notModel} ${rule}` }, fold, body)];
}

// Each title of a pair has both rewards, because a narrow window shows only one title at a time.
function rewardsOf(episode, episodes) {
  if (episodes.length < 2) return "";
  const [before, after] = episodes.map((member) => html(member === episode ? "b" : "span", {}, member.scoreText));
  return html("p", { class: "rewards" }, "reward ", before, " before, ", after, " after");
}

function transcript(episode, scale, episodes) {
  const title = `${data.runs.length > 1 ? `${run().label}: ` : ""}${titleOf(episode)}`;
  const article = html("article", { class: episode === shownEpisode() ? "chosen" : "" },
    html("div", { class: "title" }, html("h3", {}, title), rewardsOf(episode, episodes)),
    html("div", { class: "legend" }, legend(episode, scale)),
    html("div", { class: "blocks" }, episode.blocks.map((content) => block(content, scale))));
  const { pattern } = parseQuery(state.query);
  if (pattern) highlight([...article.querySelectorAll(".searched")], pattern);
  return article;
}

// Returns a held-out problem's earlier and later episode, or nothing if the report lacks either.
function pairOf(episode) {
  const baseline = episode.step === "after" ? state.baseline : episode.step;
  const pair = [baseline, "after"].map((step) => run().episodes.find((other) => other.step === step && other.number === episode.number));
  return pair[0] && pair[1]?.gains?.[baseline] !== undefined ? pair : null;
}

function drawReader() {
  restrict("colour", Object.keys(data.modes));
  const episode = shownEpisode(), pair = episode && pairOf(episode);
  const episodes = pair && state.paired ? pair : episode ? [episode] : [];
  for (const button of $$("[data-mode]")) button.ariaPressed = button.dataset.mode === state.colour;
  Object.assign($("#paired"), { hidden: !pair, ariaPressed: Boolean(state.paired) });

  const shown = JSON.stringify([state.run, episode && idOf(episode), episodes.map(idOf)]), style = JSON.stringify([state.colour, state.query]);
  if (shown === reader.shown && style === reader.style) return;
  const isNew = shown !== reader.shown, cursor = isNew ? -1 : $$(".token").indexOf($(".token.current"));
  Object.assign(reader, { shown, style });
  // Episodes that are shown together share one scale, so that equal colours mean equal numbers.
  const scale = episodes.flatMap(numbersOf).reduce((largest, number) => Math.max(largest, Math.abs(number)), data.modes[state.colour].min_scale);
  setChildren("#transcripts", episodes.map((member) => transcript(member, scale, episodes)));
  setChildren("#token", html("span", { class: "muted" }, "Point at a model token, or use ← and →, for its numbers."));
  selectToken($$(".token")[cursor]);
  measureBars();
  if (isNew && $("#reader").getBoundingClientRect().top < 0) $("#reader").scrollIntoView();
  // The page stays where it is while the reader types, or moves through a list that would leave the window.
  if (isNew && $("#list").contains(document.activeElement) && !isBelowList()) reveal($(".chosen mark"));
}

// Tells the style sheet how high the sticky bars are, so that scrolling by a page skips no line under them.
function measureBars() {
  const controls = $("#controls").offsetHeight, title = Math.max(0, ...$$(".title").map((title) => title.offsetHeight));
  document.documentElement.style.setProperty("--controls", `${controls}px`);
  document.documentElement.style.setProperty("--bars", `${controls + title}px`);
}

function reveal(element) {
  if (!element) return;
  const { top, bottom } = element.getBoundingClientRect(), title = element.closest("article").querySelector(".title");
  if (top < title.getBoundingClientRect().bottom || bottom > innerHeight) element.scrollIntoView({ block: "center" });
}

function selectToken(element) {
  if (!element) return;
  $(".token.current")?.classList.remove("current");
  element.classList.add("current");
  const [text, ...numbers] = element.token;
  const details = numbers.flatMap((number, i) => (number === null ? [] : `   ${data.modes[NUMERIC_MODES[i]].title} ${number}`));
  setChildren("#token", html("bdi", {}, html("b", {}, JSON.stringify(text))), details);
}

function onReaderKey(event) {
  if (event.key === "Escape") enterList();
  const tokens = $$(".token"), offset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!offset || event.altKey || event.metaKey) return; // With those keys, an arrow means Back or Forward.
  event.preventDefault();
  const current = $(".token.current"), token = current ? tokens[tokens.indexOf(current) + offset] : $(".chosen .token");
  if (!token) return;
  selectToken(token);
  reveal(token);
}

function enterReader() {
  $("#reader").scrollIntoView();
  $("#transcripts").focus({ preventScroll: true });
  reveal($(".chosen mark"));
}

function setUpReader() {
  setChildren("#modes",
    html("button", { id: "to-list", click: enterList }, "↑ List"),
    html("span", {}, "Colour by"),
    Object.entries(data.modes).map(([mode, { title }]) => html("button", { "data-mode": mode, click: () => choose({ colour: mode }) }, title)),
    html("button", { id: "paired", click: () => choose({ paired: state.paired ? "" : "yes" }) }, "before and after"));
  // Unlike mouseover, mousemove does not fire when the keyboard scrolls a token under a resting pointer.
  $("#transcripts").onmousemove = $("#transcripts").onclick = ({ target }) => selectToken(target.closest(".token"));
  $("#reader").onkeydown = onReaderKey;
  new ResizeObserver(measureBars).observe($("#controls"));
}
