// The charts, their key, and the menu that adds a chart.

const METRICS = [...new Set(data.groups.flatMap((group) => Object.keys(group.curves)))];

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
    const remove = ({ detail }) => {
      if (detail > 1) return; // The second click of a double click lands on the next chart's button.
      const position = main.length + added.indexOf(key), top = scrollY;
      choose({ metrics: JSON.stringify(added.filter((other) => other !== key)) });
      const drawings = $$("figure svg");
      (drawings[position] ?? drawings.at(-1))?.focus({ preventScroll: true });
      scrollTo(scrollX, top);
    };
    return html("button", { "aria-label": `Remove ${key}`, click: remove }, "Remove");
  };
  const charts = [...main.map((key) => chart(key)), ...added.map((key) => chart(key, removeButton(key)))];
  setChildren("#curves", charts.length ? charts : "No training step has finished yet.");
  setChildren("#metric", option("", "Choose one"), METRICS.filter((key) => !main.includes(key) && !added.includes(key)).map((key) => option(key)));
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
  for (const text of data.groups.flatMap((group) => group.earlyEnds)) notes.add(`${text}, so later points are those of the other seeds.`);
  setChildren("#curve-notes", [...notes].join(" "));
  $("#add").onclick = () => $("#metric").value && choose({ metrics: JSON.stringify([...addedMetrics(), $("#metric").value]) });
}
