// The data that report.py embeds, and the reader's choices. The address holds every choice that differs from its
// default, so that links, reloading and the Back button work.

const data = JSON.parse($("#data").textContent);
const DEFAULTS = {
  run: "0",
  // Only training episodes have advantages and KLs.
  scope: ["advantage", "kl", "teacher"].includes(data.mode) ? "training" : "all",
  end: "",
  errors: "",
  query: "",
  sort: "-step", // A minus sign means descending.
  episode: "", // An episode's id. If it is empty, the first row is shown.
  baseline: "before",
  colour: data.mode,
  paired: "yes",
  metrics: "[]", // The added charts, as JSON, because a metric's name may contain any character.
};
const state = { ...DEFAULTS };

const run = () => data.runs[state.run];
const idOf = (episode) => `${episode.step}.${episode.number}`;
const fileOf = (episode, runData = run()) => runData.filesByLabel.get(episode.step);
const titleOf = (episode, runData = run()) => `episode ${episode.number} of ${fileOf(episode, runData).title}`;

for (const runData of data.runs) {
  runData.filesByLabel = new Map(runData.files.map((file, position) => [file.label, Object.assign(file, { position })]));
}

function readAddress() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  for (const [name, value] of Object.entries(DEFAULTS)) state[name] = parameters.get(name) ?? value;
}

// Gives a choice its default if this report cannot show it. An address may be mistyped, or from another report.
function restrict(name, allowed) {
  if (!allowed.includes(state[name])) state[name] = allowed.includes(DEFAULTS[name]) ? DEFAULTS[name] : allowed[0];
}

// Applies the reader's choices. A small change, such as one more letter of a filter, adds no step to the history.
function choose(changes, isSmall = false) {
  Object.assign(state, changes);
  draw();
  if (isFilteredOut()) state.episode = "";
  const address = `#${new URLSearchParams(Object.entries(state).filter(([name, value]) => value !== DEFAULTS[name]))}`;
  if (address !== (location.hash || "#")) history[isSmall ? "replaceState" : "pushState"](null, "", address);
}

// Returns a function that calls `drawPart` only if one of the named choices has changed since its last call.
// What is not drawn again keeps its focus, its scroll position and its open folds.
function whenChanged(names, drawPart) {
  let drawnFor;
  return () => {
    const key = () => JSON.stringify(names.map((name) => state[name]));
    if (key() === drawnFor) return;
    drawPart();
    drawnFor = key();
  };
}
