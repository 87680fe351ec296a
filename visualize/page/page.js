"use strict";
// Whatever comes from a run enters the page as a text node, and never as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const NUMBERS = Object.keys(data.modes).slice(1);
const DASHES = ["", "6 3", "8 3 2 3", "2 3"];
const COLUMNS = { step: "step", number: "#", score: "reward", end: "end", turns: "turns", errors: "errors" };
const PAGE = 200;
const state = { run: 0, episode: null, mode: data.mode, sort: null, sign: 1, shown: PAGE, paired: true };

const $ = (selector) => document.querySelector(selector);
const run = () => data.runs[state.run];
const figure = (number) => String(Number(number.toPrecision(3)));

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(2)) element.append(child);
  return element;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const put = (selector, children) => $(selector).replaceChildren(fill(new DocumentFragment(), {}, children));
const options = (first, values) => [html("option", { value: "" }, first), values.map((own) => html("option", {}, own))];

// Curves

function stroke(index) {
  const { lines } = data.colours;
  return { stroke: lines[index % lines.length], "stroke-dasharray": DASHES[index % DASHES.length], "stroke-width": 1.6, fill: "none" };
}

function ticks(low, high, whole) {
  const rough = (high - low) / 6, power = 10 ** Math.floor(Math.log10(rough));
  const size = Math.max(power * [1, 2, 5, 10].find((factor) => factor * power >= rough), whole ? 1 : 0);
  const first = Math.ceil(low / size);
  return Array.from({ length: Math.floor(high / size) - first + 1 }, (_, i) => (first + i) * size);
}

function extent(numbers) {
  const low = Math.min(...numbers), high = Math.max(...numbers);
  return high > low ? [low, high] : [low - 1, high + 1];
}

function chart(key) {
  const curves = data.runs.map((own) => own.curves[key]), known = curves.filter(Boolean);
  const points = known.flatMap((curve) => [...curve.points, ...curve.validation]);
  const [first, last] = extent(points.map((point) => point[0]));
  const [low, high] = extent(points.flatMap((point) => point.slice(1)));
  const x = (step) => 52 + (336 * (step - first)) / (last - first);
  const y = (value) => 172 - (164 * (value - low)) / (high - low);
  const path = (own, column) => own.map((point) => `${x(point[0])},${y(point[column])}`).join(" ");
  const dot = (point, r, colour, text) =>
    svg("circle", { cx: x(point[0]), cy: y(point[1]), r, fill: colour }, svg("title", {}, `step ${Math.round(point[0])}: ${text}`));
  const drawn = curves.map((curve, index) => {
    if (!curve) return [];
    const { points: own, validation } = curve, line = stroke(index);
    const colour = curves.length > 1 ? line.stroke : data.colours.lines[1];
    return [
      svg("polygon", { class: "interval", points: `${path(validation, 2)} ${path([...validation].reverse(), 3)}`, fill: colour, stroke: colour, opacity: 0.25 }),
      svg("polyline", { points: path(own, 1), ...line }),
      own.map((point) => dot(point, 2.5, own.length < 30 ? line.stroke : "transparent", figure(point[1]))),
      validation.map((point) => dot(point, 4, colour, `validation ${figure(point[1])} (${figure(point[2])} to ${figure(point[3])})`)),
    ];
  });
  const note = known.some((curve) => curve.validation.length) ? "; dots are validation, with its 95% interval" : "";
  return html("div", {}, html("h3", {}, known[0].title, html("small", { class: "quiet" }, ` by step${note}`)),
    svg("svg", { viewBox: "0 0 400 195", role: "img", "aria-label": known[0].title },
      ticks(low, high).map((value) => [
        svg("line", { class: "grid", x1: 52, x2: 388, y1: y(value), y2: y(value) }),
        svg("text", { x: 47, y: y(value) + 4, "text-anchor": "end" }, Number(value.toPrecision(6))),
      ]),
      ticks(first, last, true).map((step) => svg("text", { x: x(step), y: 190, "text-anchor": "middle" }, step)),
      ...drawn));
}

// Transcripts

function shade(number, reach) {
  const { zero, low, high } = data.colours, share = Math.min(Math.abs(number) / reach, 1);
  return `rgb(${zero.map((own, i) => Math.round(own + share * ((number > 0 ? high : low)[i] - own)))})`;
}
const span = (colour, text, more = {}) =>
  html("span", { ...more, class: `${more.class ?? ""} ${colour ? "shaded" : ""}`, style: colour ? `background:${colour}` : "" }, text);

function legend(numbers, reach) {
  const mode = data.modes[state.mode];
  if (state.mode === "source") {
    const sources = Object.entries(data.colours.sources).map(([name, colour]) => span(colour, name));
    return [span(null, "prompt"), sources, " Only model tokens are trained."];
  }
  if (!numbers.length) return [`No ${mode.title} in this episode, as ${mode.absent}.`];
  const shares = [-1, -0.5, 0, 0.5, 1].slice(0, mode.high ? 5 : 3);
  return [`${mode.low} `, shares.map((share) => span(shade(share * reach, reach), figure(share * reach))), ` ${mode.high}`];
}

function pick(element) {
  if (!element) return;
  $(".token.current")?.classList.remove("current");
  element.classList.add("current");
  const [text, ...numbers] = element.token;
  const said = numbers.flatMap((number, i) => (number === null ? [] : `   ${data.modes[NUMBERS[i]].title} ${number}`));
  put("#token", [html("bdi", {}, html("b", {}, JSON.stringify(text))), said]);
}

function transcript(episode) {
  const column = NUMBERS.indexOf(state.mode) + 1;
  const tokens = episode.blocks.flatMap(([, content]) => (Array.isArray(content) ? content : []));
  const numbers = column ? tokens.map((token) => token[column]).filter((number) => number !== null) : [];
  const reach = numbers.reduce((most, number) => Math.max(most, Math.abs(number)), data.modes[state.mode].least_reach);
  const token = (own) => {
    const colour = column ? own[column] !== null && shade(own[column], reach) : data.colours.sources.model;
    const point = (event) => pick(event.target);
    return Object.assign(span(colour, own[0].replaceAll("\n", "↵\n"), { class: "token", mouseenter: point, click: point }), { token: own });
  };
  const blocks = episode.blocks.map(([label, content, shared]) => {
    const prompt = run().prompts[shared], colour = !column && data.colours.sources[label];
    const fold = prompt ? html("details", {}, html("summary", {}, `${prompt.split("\n").length - 1} shared lines`), prompt) : "";
    const given = ["prompt", "tool", "forced"].includes(label) ? "given" : "";
    const rule = ["context", "reward"].includes(label) ? "rule" : "";
    const body = Array.isArray(content) ? content.map(token) : span(colour, content.replace(/^\n+|\n+$/g, ""));
    return [html("div", { class: `label ${rule}` }, label), html("div", { class: `text ${given} ${rule}` }, fold, body)];
  });
  const title = `${/^\d/.test(episode.step) ? "step " : ""}${episode.step}, episode ${episode.number}`;
  return html("article", {}, html("h3", {}, title), html("div", { class: "legend" }, legend(numbers, reach)), html("div", { class: "blocks" }, blocks));
}

function drawReader() {
  const { episode } = state, twin = (step) => run().episodes.find((own) => own.step === step && own.number === episode.number && own.problem === episode.problem);
  const heldOut = ["before", "warm", "after"].includes(episode?.step);
  const pair = heldOut ? [episode.step === "after" ? twin("before") : episode, twin("after")].filter(Boolean) : [];
  const button = (title, pressed, change) =>
    html("button", { "aria-pressed": pressed, click: () => { Object.assign(state, change); drawReader(); } }, title);
  put("#modes", [
    "Colour by",
    Object.entries(data.modes).map(([mode, { title }]) => button(title, mode === state.mode, { mode })),
    pair.length > 1 ? button("side by side", state.paired, { paired: !state.paired }) : "",
  ]);
  put("#token", [html("span", { class: "quiet" }, "Point at a model token for its numbers, or click and use ← and →.")]);
  put("#transcripts", episode ? (state.paired && pair.length > 1 ? pair : [episode]).map(transcript) : ["No episode."]);
}

// The table

function textOf(episode) {
  const whole = ([, content, shared]) => run().prompts[shared] + (Array.isArray(content) ? content.map((token) => token[0]).join("") : content);
  return (episode.text ??= episode.blocks.map(whole).join("").toLowerCase());
}

function drawTable() {
  const [step, end, text] = ["#step", "#end", "#text"].map((selector) => $(selector).value);
  const rows = run().episodes.filter((own) =>
    (!step || own.step === step) && (!end || own.end === end) && (!$("#errors").checked || own.errors) &&
    (!text || textOf(own).includes(text.toLowerCase())));
  const { sort, sign } = state;
  if (sort === "step" && sign < 0) rows.reverse();
  else if (sort && sort !== "step") rows.sort((a, b) => (a[sort] === null) - (b[sort] === null) || sign * ((a[sort] > b[sort]) - (a[sort] < b[sort])));
  const sortBy = (key) => () => { Object.assign(state, { sort: key, sign: sort === key ? -sign : -1 }); drawTable(); };
  put("thead", [html("tr", {}, Object.entries(COLUMNS).map(([key, title]) =>
    html("th", {}, html("button", { click: sortBy(key) }, title + (sort === key ? (sign < 0 ? " ↓" : " ↑") : "")))))]);
  put("tbody", rows.slice(0, state.shown).map((own) => {
    const choose = ({ type, key, currentTarget }) => {
      if (type === "keydown" && key !== "Enter") return;
      $("tr[aria-selected=true]")?.setAttribute("aria-selected", false);
      currentTarget.setAttribute("aria-selected", true);
      state.episode = own;
      drawReader();
    };
    const cell = (key) => html("td", {}, key !== "score" ? own[key] : own.score?.toFixed(3) ?? "unscored");
    return html("tr", { tabindex: 0, "aria-selected": own === state.episode, click: choose, keydown: choose }, Object.keys(COLUMNS).map(cell));
  }));
  Object.assign($("#more"), { hidden: rows.length <= state.shown, textContent: `Show more of the ${rows.length}` });
}

function openRun(index, episode) {
  state.run = $("#run").value = Number(index);
  const { episodes, leftOut } = run(), distinct = (key) => [...new Set(episodes.map((own) => own[key]))];
  state.episode = episode ?? episodes.findLast((own) => /^\d/.test(own.step)) ?? episodes[0];
  put("#step", options("any step", distinct("step")));
  put("#end", options("any end", distinct("end")));
  $("#step").value = state.episode?.step ?? "";
  put("#left-out", [leftOut]);
  drawTable();
  drawReader();
}

// Start

document.title = data.runs.map((own) => own.label).join(", ");
put("#runs", data.runs.map((own, index) =>
  html("p", {}, svg("svg", { class: "key" }, svg("line", { x2: 28, y1: 5, y2: 5, ...stroke(index), "stroke-width": 3 })),
    html("b", {}, own.label), html("span", { class: "quiet" }, ` ${[`${own.steps} steps`, ...own.headline].join(" · ")}`))));
const findings = data.runs.flatMap((own, index) => own.findings.map(({ text, examples }) =>
  html("div", { class: "finding" }, html("p", {}, data.runs.length > 1 ? html("b", {}, `${own.label}: `) : "", text),
    examples.map((place) => own.episodes[place]).map((episode) =>
      html("button", { click: () => { openRun(index, episode); $("#episodes").scrollIntoView(); } }, `step ${episode.step}, episode ${episode.number}`)))));
put("#findings", findings.length ? findings : [data.main.length ? "None: every check passes." : "None yet."]);
put("#curves", data.main.length ? data.main.map(chart) : ["No step has ended yet."]);
put("#metric", options("add a metric", [...new Set(data.runs.flatMap((own) => Object.keys(own.curves)))].filter((key) => !data.main.includes(key))));
put("#run", data.runs.map((own, index) => html("option", { value: index }, own.label)));
$("#run").hidden = data.runs.length < 2;
$("#run").onchange = (event) => openRun(event.target.value);
$("#metric").onchange = ({ target }) => { $("#curves").append(chart(target.value)); target.selectedOptions[0].remove(); };
$("#more").onclick = () => { state.shown += PAGE; drawTable(); };
for (const selector of ["#step", "#end", "#errors", "#text"]) $(selector).oninput = drawTable;
$("#transcripts").onkeydown = ({ key }) => {
  const tokens = [...document.querySelectorAll(".token")], by = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (by) pick(tokens[tokens.indexOf($(".token.current")) + by]);
};
openRun(0);
