// The charts, their key, and the menu that adds a chart.

const DASHES = ["", "6 3", "8 3 2 3", "2 3"];
const METRICS = [...new Set(data.groups.flatMap((group) => Object.keys(group.curves)))];

function stroke(index) {
  const { lines } = data.colours;
  return { stroke: lines[index % lines.length], "stroke-dasharray": DASHES[index % DASHES.length], "stroke-width": 1.6, fill: "none" };
}

// Returns up to about six axis ticks, spaced by 1, 2 or 5 times a power of ten.
function ticks(low, high, integersOnly) {
  const rough = (high - low) / 6, power = 10 ** Math.floor(Math.log10(rough));
  const size = Math.max(power * [1, 2, 5, 10].find((factor) => factor * power >= rough), integersOnly ? 1 : 0);
  const first = Math.ceil(low / size);
  return Array.from({ length: Math.floor(high / size) - first + 1 }, (_, i) => (first + i) * size);
}

// Returns the range of an axis. If the numbers are all equal, it reaches to 0 and does not cross it.
function extent(numbers) {
  const low = Math.min(...numbers), high = Math.max(...numbers);
  if (high > low) return [low, high];
  return low < 0 ? [2 * low, 0] : [0, 2 * high || 1];
}

// Draws one group's curve. `x` and `y` turn a step and a value into coordinates.
function series(curve, index, x, y) {
  const { points: training, validation, band } = curve, line = stroke(index);
  const colour = data.groups.length > 1 ? line.stroke : data.colours.lines[1];
  const name = data.runs.length > 1 ? `${data.groups[index].label}, ` : "";
  const path = (points, column) => points.map((point) => `${x(point[0])},${y(point[column])}`);
  const area = (points, from, to) => [...path(points, from), ...path(points, to).reverse()].join(" ");
  const dot = ([step, value], r, fill, text) =>
    svg("circle", { cx: x(step), cy: y(value), r, fill }, svg("title", {}, `${name}step ${Math.round(step)}: ${text}`));
  const spread = band.length
    ? [
      svg("polygon", { class: "band", points: area(band, 1, 2), fill: line.stroke, opacity: 0.18 }),
      validation.map(([step, , from, to]) => svg("line", { x1: x(step), x2: x(step), y1: y(from), y2: y(to), stroke: colour })),
    ]
    : svg("polygon", { class: "interval", points: area(validation, 2, 3), fill: colour, stroke: colour, opacity: 0.25 });
  return [
    spread,
    svg("polyline", { points: path(training, 1).join(" "), ...line }),
    training.map((point) => dot(point, 2.5, training.length < 30 ? line.stroke : "transparent", formatNumber(point[1]))),
    validation.map((point) => {
      const [mean, from, to] = point.slice(1).map(formatNumber);
      return dot(point, validation.length < 30 ? 4 : 2, colour, `validation ${mean} (${from} to ${to})`);
    }),
  ];
}

function chart(key, ...buttons) {
  const curves = data.groups.map((group) => group.curves[key]), present = curves.filter(Boolean);
  const points = present.flatMap((curve) => [...curve.points, ...curve.validation, ...curve.band]);
  const values = points.flatMap((point) => point.slice(1));
  const [first, last] = extent(points.map((point) => point[0])), [low, high] = extent(values);
  const x = (step) => 52 + (336 * (step - first)) / (last - first);
  const y = (value) => 172 - (164 * (value - low)) / (high - low);
  const validated = present.filter((curve) => curve.validation.length);
  const spreads = new Set(validated.map((curve) => (curve.band.length ? "range over seeds" : "95% interval")));
  const note = spreads.size ? `; dots are validation scores, with their ${[...spreads].join(" or ")}` : "";
  return html("figure", {},
    html("figcaption", {}, html("h3", {}, present[0].title, html("small", { class: "muted" }, ` by step${note}`)), buttons),
    svg("svg", { viewBox: "0 0 400 195", role: "img", "aria-label": present[0].title },
      ticks(low, high, values.every(Number.isInteger)).map((value) => [
        svg("line", { class: "grid", x1: 52, x2: 388, y1: y(value), y2: y(value) }),
        svg("text", { class: "value", x: 47, y: y(value) + 4, "text-anchor": "end" }, Number(value.toPrecision(6))),
      ]),
      ticks(first, last, true).map((step) => svg("text", { x: x(step), y: 190, "text-anchor": "middle" }, step)),
      curves.map((curve, index) => (curve ? series(curve, index, x, y) : []))));
}

function addedMetrics() {
  try {
    return [...new Set(JSON.parse(state.metrics))].filter((key) => METRICS.includes(key));
  } catch {
    return []; // The address was mistyped.
  }
}

const drawCurves = whenChanged(["metrics"], () => {
  const main = data.main.filter((key) => METRICS.includes(key)), added = addedMetrics();
  const removeButton = (key) => {
    const remove = () => {
      choose({ metrics: JSON.stringify(added.filter((other) => other !== key)) });
      $("#metric").focus();
    };
    return html("button", { "aria-label": `Remove ${key}`, click: remove }, "Remove");
  };
  const charts = [...main.map((key) => chart(key)), ...added.map((key) => chart(key, removeButton(key)))];
  setChildren("#curves", charts.length ? charts : "No training step has finished yet.");
  setChildren("#metric", METRICS.filter((key) => !main.includes(key) && !added.includes(key)).map((key) => option(key)));
  $("#adding").hidden = METRICS.length === main.length;
});

function setUpCurves() {
  $("#key").hidden = data.runs.length < 2;
  setChildren("#key", data.groups.map((group, index) => {
    const line = svg("svg", {}, svg("line", { x2: 28, y1: 5, y2: 5, ...stroke(index), "stroke-width": 3 }));
    return Object.keys(group.curves).length ? html("span", {}, line, group.label) : "";
  }));
  const notes = new Set(data.runs.flatMap((runData) => runData.curveNotes));
  if (data.groups.some((group) => group.runs.length > 1)) {
    notes.add("For several seeds, the line is their mean, and the band goes from the lowest to the highest.");
  }
  setChildren("#curve-notes", [...notes].join(" "));
  $("#add").onclick = () => $("#metric").value && choose({ metrics: JSON.stringify([...addedMetrics(), $("#metric").value]) });
}
