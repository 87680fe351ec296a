// One chart: its axes, its curves, and a readout that follows the pointer, a tap and the arrow keys.

const DASHES = ["", "6 3", "8 3 2 3", "2 3"];
const WIDTH = 400, TOP = 8, BOTTOM = 172, CHARACTER_WIDTH = 7; // These are in the units of the viewBox.

function stroke(index) {
  const { lines } = data.colours;
  return { stroke: lines[index % lines.length], "stroke-dasharray": DASHES[index % DASHES.length], "stroke-width": 1.6, fill: "none" };
}

// Returns up to about `count` axis ticks, spaced by 1, 2 or 5 times a power of ten.
function ticks(low, high, integersOnly, count = 6) {
  const rough = (high - low) / count, power = 10 ** Math.floor(Math.log10(rough));
  const size = Math.max(power * [1, 2, 5, 10].find((factor) => factor * power >= rough), integersOnly ? 1 : 0);
  const first = Math.ceil(low / size);
  return Array.from({ length: Math.floor(high / size) - first + 1 }, (_, i) => (first + i) * size);
}

// Returns the range of an axis. If the numbers are all equal, it reaches to 0 and does not cross it.
function extent(numbers) {
  const low = Math.min(...numbers), high = Math.max(...numbers);
  if (high - low > 1e-9 * Math.abs(high)) return [low, high];
  return low < 0 ? [2 * low, 0] : [0, 2 * high || 1];
}

// Draws one group's curve. `x` and `y` turn a step and a value into coordinates.
function series(curve, index, x, y) {
  const { points: training, validation, band } = curve, line = stroke(index);
  const colour = data.groups.length > 1 ? line.stroke : data.colours.lines[1], size = validation.length < 30 ? 5 : 3;
  const path = (points, column) => points.map((point) => `${x(point[0])},${y(point[column])}`);
  const area = (points, from, to) => [...path(points, from), ...path(points, to).reverse()].join(" ");
  const spread = band.length
    ? [
      svg("polygon", { class: "band", points: area(band, 1, 2), fill: line.stroke, opacity: 0.18 }),
      validation.map(([step, , from, to]) => svg("line", { x1: x(step), x2: x(step), y1: y(from), y2: y(to), stroke: colour })),
    ]
    : svg("polygon", { class: "interval", points: area(validation, 2, 3), fill: colour, stroke: colour, opacity: 0.25 });
  return [
    spread,
    svg("polyline", { points: path(training, 1).join(" "), ...line }),
    training.length < 30 ? training.map(([step, value]) => svg("circle", { cx: x(step), cy: y(value), r: 2, fill: line.stroke })) : [],
    validation.map(([step, value]) =>
      svg("path", { class: "validation", stroke: colour, d: `M${x(step)},${y(value) - size}l${size},${size} -${size},${size} -${size},-${size}z` })),
  ];
}

// Returns one line of a readout.
function valuesAt(step, curve, index) {
  // Long curves are averaged, each over spans of its own, so the nearest point counts.
  const nearest = (points) => points[0]?.[0] <= step && step <= points.at(-1)[0] && points.reduce((a, b) => (Math.abs(b[0] - step) < Math.abs(a[0] - step) ? b : a));
  const [point, band, validation] = [nearest(curve.points), nearest(curve.band), curve.validation.find(([at]) => at === step)]
    .map((found) => found && found.slice(1).map((value) => formatNumber(value)));
  const parts = [
    point && `${point[0]}${band && band[0] !== band[1] ? ` (${band.join(" to ")})` : ""}`,
    validation && `◇ ${validation[0]} (${validation[1]} to ${validation[2]})`,
  ];
  const name = data.runs.length > 1 ? [html("span", { style: `color:${stroke(index).stroke}` }, "● "), `${data.groups[index].label}: `] : [];
  return html("div", {}, name, html("b", {}, parts.filter(Boolean).join(", ") || "–"));
}

// Returns the readout of a drawing, and adds a line to the drawing that marks the readout's step.
function readout(drawing, curves, x) {
  const steps = [...new Set(curves.flatMap((curve) => (curve ? [...curve.points, ...curve.validation] : [])).map(([step]) => step))].sort((a, b) => a - b);
  const output = html("output", { class: "readout" }), cursor = svg("line", { class: "cursor", y1: TOP, y2: BOTTOM });
  let current;
  const show = (index) => {
    current = Math.min(Math.max(index, 0), steps.length - 1);
    const step = steps[current], lines = curves.map((curve, group) => (curve ? valuesAt(step, curve, group) : []));
    fill(cursor, { x1: x(step), x2: x(step) }, []);
    output.replaceChildren(html("div", {}, `step ${formatCount(step)}`), html("div", {}, lines));
  };
  const point = ({ clientX }) => {
    const { left, width } = drawing.getBoundingClientRect();
    const distances = steps.map((step) => Math.abs(x(step) - (WIDTH * (clientX - left)) / width));
    show(distances.indexOf(Math.min(...distances)));
  };
  const keydown = (event) => {
    const offset = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
    if (!offset || event.altKey || event.metaKey) return;
    event.preventDefault();
    show(current + offset * (event.shiftKey ? 10 : 1));
  };
  fill(drawing, { pointermove: point, pointerdown: point, keydown }, [cursor]);
  show(Infinity);
  return output;
}

function chart(key, ...buttons) {
  const curves = data.groups.map((group) => group.curves[key]), present = curves.filter(Boolean), { title } = present[0];
  const points = present.flatMap((curve) => [...curve.points, ...curve.validation, ...curve.band]);
  const values = points.flatMap((point) => point.slice(1));
  const [first, last] = extent(points.map((point) => point[0])), [low, high] = extent(values);
  const labels = ticks(low, high, values.every(Number.isInteger)).map((value) => [value, formatNumber(value, 7)]);
  // The margins make room for the longest labels.
  const stepWidth = CHARACTER_WIDTH * formatCount(last).length, right = WIDTH - 4 - stepWidth / 2;
  const left = 8 + CHARACTER_WIDTH * Math.max(4, ...labels.map(([, label]) => label.length));
  const x = (step) => left + ((right - left) * (step - first)) / (last - first);
  const y = (value) => BOTTOM - ((BOTTOM - TOP) * (value - low)) / (high - low);
  const validated = present.filter((curve) => curve.validation.length);
  const spreads = new Set(validated.map((curve) => (curve.band.length ? "range over seeds" : "95% interval")));
  const note = spreads.size ? `; ◇ is a validation score, with its ${[...spreads].join(" or ")}` : "";
  const drawing = svg("svg", { viewBox: `0 0 ${WIDTH} 195`, role: "img", tabindex: 0, "aria-label": `${title}. The left and right arrows choose a step.` },
    labels.map(([value, label]) => [
      svg("line", { class: "grid", x1: left, x2: right, y1: y(value), y2: y(value) }),
      svg("text", { class: "value", x: left - 5, y: y(value) + 4, "text-anchor": "end" }, label),
    ]),
    ticks(first, last, true, Math.min(6, (right - left) / (stepWidth + 8))).map((step) =>
      svg("text", { x: x(step), y: 190, "text-anchor": "middle" }, formatCount(step))),
    curves.map((curve, index) => (curve ? series(curve, index, x, y) : [])));
  return html("figure", {},
    html("figcaption", {}, html("h3", {}, title, html("small", { class: "muted" }, ` by step${note}`)), buttons),
    drawing, readout(drawing, curves, x));
}
