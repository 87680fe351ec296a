// The top of the page: which run is best, whether each run's training helped, and the findings.

function drawOverview() {
  document.title = data.runs.map((runData) => runData.label).join(", ");
  if (data.ranking) drawRanking(data.ranking);
  setChildren("#comparisons", data.comparisons.map((text) => html("p", { class: "gain" }, text)));
  setChildren("#runs", data.runs.map(({ label, description, verdict }) =>
    html("div", { class: "run" },
      html("p", {}, html("b", {}, label), html("span", { class: "muted" }, ` ${description}`)),
      verdict.map(({ text, outcome }) => html("p", { class: outcome && `gain ${outcome}` }, text)))));
  setChildren("#findings", data.runs.map(findingsOf));
  for (const section of $$(".training")) section.hidden = data.runs.every((runData) => runData.isEvaluation);
}

// In a narrow window, each row becomes a block whose cells show their `data-title`.
function drawRanking({ columns, rows, notes }) {
  const row = (cells) => html("div", { role: "row" }, cells.map((text, i) => html("div", { role: "cell", "data-title": columns[i] }, text)));
  setChildren("#ranking",
    html("div", { role: "table", "aria-label": "The runs, best first" },
      html("div", { role: "row" }, columns.map((title) => html("div", { role: "columnheader" }, title))),
      rows.map(row)),
    html("p", { class: "muted" }, notes.join(" ")));
}

function findingsOf(runData, index) {
  const sentence = (text) => html("p", {}, data.runs.length > 1 ? html("b", {}, `${runData.label}: `) : "", text);
  const link = (episode, baseline) => {
    const open = () => {
      choose({ run: String(index), scope: episode.step, end: "", errors: "", query: "", baseline, episode: idOf(episode) });
      enterReader();
    };
    return html("button", { click: open }, titleOf(episode, runData));
  };
  return [
    runData.findings.map(({ text, examples, baseline }) =>
      html("div", { class: "finding" }, sentence(text),
        html("div", { class: "bar" }, examples.map((position) => link(runData.episodes[position], baseline))))),
    runData.limitsOfFindings ? sentence(runData.limitsOfFindings) : "",
  ];
}
