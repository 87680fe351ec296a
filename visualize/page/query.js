// The query language of the filter box. It is the twin of query.py, and a test holds the two together.

const TERM = /(?<!\S)(?:reward\s*(<=|>=|<|>|=)\s*(\S*)|(end|error|tool):(\S*))/g;
const COMPARE = { "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b, "=": (a, b) => a === b };

// Returns `matches(episode)`, the `text` to search for and its `pattern`, and an `error` if the query is invalid.
function parseQuery(query) {
  const terms = [...query.matchAll(TERM)], text = query.replace(TERM, "").trim();
  const pattern = text && new RegExp(text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "giu");
  const invalid = terms.find(([, sign, number]) => sign && Number.isNaN(Number(number || NaN)));
  if (invalid) return { matches: () => false, error: `In the filter, reward${invalid[1]} must be followed by a number, such as 0.5.` };
  const matches = (episode) =>
    terms.every((term) => matchesTerm(episode, term)) && (!text || searchedText(episode).search(pattern) >= 0);
  return { matches, text, pattern };
}

function matchesTerm(episode, [, sign, number, field, value]) {
  if (field === "end") return episode.end.startsWith(value);
  if (field === "tool") return episode.tools.includes(value);
  if (field === "error") return Object.keys(episode.errors).some((kind) => value === "any" || kind.startsWith(value));
  return episode.score !== null && COMPARE[sign](episode.score, Number(number));
}

function searchedText(episode) {
  episode.text ??= episode.blocks
    .filter(([label]) => data.searchedLabels.includes(label))
    .map(([, content]) => (Array.isArray(content) ? content.map((token) => token[0]).join("") : content))
    .join("");
  return episode.text;
}

// Wraps each match in <mark> elements. The elements contain only text, and a match may span several of them.
function highlight(elements, pattern) {
  const text = elements.map((element) => element.textContent).join("");
  const isFound = new Uint8Array(text.length);
  for (const match of text.matchAll(pattern)) isFound.fill(1, match.index, match.index + match[0].length);
  let start = 0;
  for (const element of elements) {
    const end = start + element.textContent.length, parts = [];
    while (start < end) {
      let stop = start;
      while (stop < end && isFound[stop] === isFound[start]) stop += 1;
      parts.push(isFound[start] ? html("mark", {}, text.slice(start, stop)) : text.slice(start, stop));
      start = stop;
    }
    element.replaceChildren(...parts);
  }
}
