// The filters and the table of episodes.

const ROWS_PER_PAGE = 200;
const gainOf = (episode) => episode.gains?.[state.baseline] ?? null;
const COLUMNS = {
  step: { title: "step", value: (episode) => fileOf(episode).position, text: (episode) => episode.step },
  number: { title: "#", value: (episode) => episode.number },
  reward: { title: "reward", value: ({ score }) => score, text: ({ scoreText }) => scoreText },
  gain: { title: "gain", value: gainOf, text: (episode) => (gainOf(episode) === null ? "" : formatGain(gainOf(episode))) },
  end: { title: "end", value: (episode) => episode.end },
  turns: { title: "turns", value: (episode) => episode.turns },
  errors: { title: "errors", value: (episode) => sum(Object.values(episode.errors)) },
};
const list = { scopes: new Map(), columns: [], episodes: [] };

// A link may name an episode that this report lacks. No other is shown in its place.
const isLacking = () => Boolean(state.episode) && !run().episodes.some((episode) => idOf(episode) === state.episode);
const isFilteredOut = () => Boolean(state.episode) && !isLacking() && !list.episodes.some((episode) => idOf(episode) === state.episode);
const shownEpisode = () => (isLacking() ? undefined : list.episodes.find((episode) => idOf(episode) === state.episode) ?? list.episodes[0]);

// Returns what the "Look in" menu offers: several files together, and then each file.
function scopesOf({ files }) {
  const ofKind = (kind) => files.filter((file) => file.kind === kind);
  const scopes = [
    ["all", "all episodes", files],
    ["training", "the training steps", ofKind("step")],
    ["validation", "the validations", ofKind("validation")],
    ...files.map((file) => [file.label, file.title, [file]]).reverse(),
  ];
  return new Map(scopes.filter(([name, , members]) => members.length || name === "all").map(([name, title, members]) => {
    const [kept, played] = ["kept", "played"].map((key) => sum(members.map((file) => file[key])));
    return [name, { title, kept, played, labels: new Set(members.map((file) => file.label)) }];
  }));
}

function drawCoverage() {
  const { kept, played } = list.scopes.get("all");
  if (kept === played) return setChildren("#coverage", `This report contains every episode of ${run().label}.`);
  const summary = `This report contains ${formatCount(kept)} of the ${counted(played, "episode")} of ${run().label}. See what it lacks.`;
  setChildren("#coverage", html("details", {}, html("summary", {}, summary),
    html("p", {}, "To limit its size, it takes the best and the worst episodes and the largest gains and losses first, so a partial list is not a fair sample."),
    html("p", {}, "Use text-env view to see all that the run stored. Past --max_transcript_mb, a run itself stores only a few episodes of each step."),
    run().gaps.map((text) => html("p", {}, text))));
}

const drawMenus = whenChanged(["run"], () => {
  const { episodes } = run(), hasGain = (baseline) => episodes.some((episode) => episode.gains?.[baseline] !== undefined);
  list.scopes = scopesOf(run());
  list.columns = Object.keys(COLUMNS).filter((key) => key !== "gain" || hasGain("before") || hasGain("warm"));
  setChildren("#scope", [...list.scopes].map(([name, { title, kept, played }]) =>
    option(name, title + (kept === played ? "" : kept ? ` (${formatCount(kept)} of ${formatCount(played)})` : " (missing)"))));
  setChildren("#end", option("", "any reason"), [...new Set(episodes.map((episode) => episode.end))].sort().map((end) => option(end)));
  $("#baseline").parentElement.hidden = !hasGain("warm");
  setChildren("thead tr", list.columns.map((key) =>
    html("th", { "data-column": key }, html("button", { click: () => sortBy(key) }, COLUMNS[key].title))));
  drawCoverage();
});

function drawFilters() {
  if (!Object.keys(data.runs).includes(state.run)) state.episode &&= `${state.episode} of run ${state.run}`;
  restrict("run", Object.keys(data.runs));
  drawMenus();
  restrict("scope", [...list.scopes.keys()]);
  restrict("end", [...$("#end").options].map(({ value }) => value));
  restrict("baseline", $("#baseline").parentElement.hidden ? ["before"] : ["before", "warm"]);
  restrict("sort", list.columns.flatMap((key) => [key, `-${key}`]));
  for (const name of ["run", "scope", "end", "baseline", "query"]) $(`#${name}`).value = state[name];
  $("#errors").checked = Boolean(state.errors);
}

// The first click puts the largest value first. For the gain, it puts the regressions first.
function sortBy(key) {
  const [first, second] = key === "gain" ? [key, `-${key}`] : [`-${key}`, key];
  choose({ sort: state.sort === first ? second : first, episode: "" });
}

function sorted(episodes) {
  const sign = state.sort.startsWith("-") ? -1 : 1, { value } = COLUMNS[state.sort.replace("-", "")];
  return episodes.sort((first, second) => {
    const a = value(first), b = value(second);
    return (a === null) - (b === null) || sign * ((a > b) - (a < b));
  });
}

function describeMatches({ error, description, pattern }) {
  const { title, kept, played } = list.scopes.get(state.scope), count = list.episodes.length;
  const searched = `${counted(kept, "episode")} in ${state.scope === "all" ? "this report" : title}`;
  const isFiltered = state.end || state.errors || state.query.trim();
  return error ?? [
    isFiltered ? `${count ? formatCount(count) : "None"} of ${searched} ${count === 1 ? "matches" : "match"}.` : `${searched}.`,
    kept < played ? `The report lacks ${counted(played - kept, "other episode")}.` : "",
    description ? `The filter's terms are: ${description}.` : "",
    pattern ? "The folded lines of the prompts are not searched." : "",
  ].filter(Boolean).join(" ");
}

const drawTable = whenChanged(["run", "scope", "end", "errors", "query", "sort", "baseline"], () => {
  const query = parseQuery(state.query), { labels } = list.scopes.get(state.scope);
  list.episodes = sorted(run().episodes.filter((episode) =>
    labels.has(episode.step) && (!state.end || episode.end === state.end) &&
    (!state.errors || COLUMNS.errors.value(episode)) && query.matches(episode)));
  setChildren("#count", describeMatches(query));
  $("#widen").hidden = state.scope === "all";
  $("#episodes").hidden = !list.episodes.length;
  for (const header of $$("#list th")) {
    const { column } = header.dataset;
    header.ariaSort = { [column]: "ascending", [`-${column}`]: "descending" }[state.sort] ?? "none";
  }
  setChildren("tbody");
  addRows(ROWS_PER_PAGE);
});

function addRows(total) {
  const cell = (episode, { value, text = value }) => html("td", {}, text(episode));
  fill($("tbody"), {}, list.episodes.slice($("tbody").rows.length, total).map((episode) => {
    const click = () => {
      choose({ episode: idOf(episode) });
      if (isBelowList()) enterReader();
      else reveal($(".chosen mark"));
    };
    return html("tr", { tabindex: -1, click }, list.columns.map((key) => cell(episode, COLUMNS[key])));
  }));
  const hidden = list.episodes.length - $("tbody").rows.length;
  Object.assign($("#more"), { hidden: !hidden, textContent: `Show more (${formatCount(hidden)} left)` });
}

function lackingText() {
  const [, step, number] = state.episode.match(/^([\w-]+)\.(\d+)$/) ?? [];
  const advice = step ? ` If the run has it, text-env view RUN --step ${step} --episode ${number} prints it.` : "";
  return `The link names an episode that this report lacks.${advice} To see another, choose it from the list.`;
}

// Marks the row of the episode that is shown. It is the table's only tab stop.
function drawSelection() {
  const position = list.episodes.indexOf(shownEpisode());
  addRows(position + 1);
  for (const row of $$("tr[aria-selected=true]")) Object.assign(row, { ariaSelected: false, tabIndex: -1 });
  Object.assign($("#lacking"), { hidden: !isLacking(), textContent: lackingText() });
  if ($("tbody tr")) $("tbody tr").tabIndex = position < 0 ? 0 : -1;
  if (position < 0) return;
  const row = Object.assign($("tbody").rows[position], { ariaSelected: true, tabIndex: 0 }), box = $("#list");
  // This scrolls the list alone, whereas scrollIntoView would move the page too.
  const highest = row.offsetTop - $("thead").offsetHeight, lowest = row.offsetTop + row.offsetHeight - box.clientHeight;
  box.scrollTop = Math.min(Math.max(box.scrollTop, lowest), highest);
}

function onListKey(event) {
  const last = list.episodes.length - 1, position = list.episodes.indexOf(shownEpisode());
  const offset = { ArrowUp: -1, ArrowDown: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity }[event.key];
  if (event.key === "Enter") enterReader();
  if (!offset) return;
  event.preventDefault();
  choose({ episode: idOf(list.episodes[Math.min(Math.max(position + offset, 0), last)]) }, true);
  enterList();
}

const enterList = () => $("tbody tr[tabindex='0']").focus();
const isBelowList = () => $("#reader").getBoundingClientRect().left < $("#list").getBoundingClientRect().right;

function setUpList() {
  setChildren("#run", data.runs.map((runData, index) => option(index, runData.label)));
  $("#run").parentElement.hidden = data.runs.length < 2;
  for (const name of ["scope", "end", "baseline"]) $(`#${name}`).onchange = ({ target }) => choose({ [name]: target.value });
  $("#run").onchange = ({ target }) => choose({ run: target.value, episode: "" });
  $("#query").addEventListener("keydown", ({ key }) => key === "Enter" && shownEpisode() && enterReader());
  $("#errors").onchange = ({ target }) => choose({ errors: target.checked ? "yes" : "" });
  $("#query").oninput = ({ target }) => choose({ query: target.value }, Boolean(state.query && target.value));
  $("#widen").onclick = () => {
    choose({ scope: "all" });
    $("#scope").focus();
  };
  $("#more").onclick = () => {
    const shown = $("tbody").rows.length;
    addRows(shown + ROWS_PER_PAGE);
    choose({ episode: idOf(list.episodes[shown]) }, true);
    enterList();
  };
  $("tbody").onkeydown = onListKey;
}
