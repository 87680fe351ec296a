// The filter box. It applies the grammar of query.py, whose comments explain the rules.

const GRAMMAR = data.grammar, NUMBER = new RegExp(GRAMMAR.number), GAP = new RegExp(GRAMMAR.gap, "g");
const filterError = (kind, ...parts) => new SyntaxError(GRAMMAR.messages[kind].replace(/{(\d)}/g, (_, index) => parts[index]));

// Returns `matches(episode)`, a `description`, the `pattern` to highlight, and an `error` if the query is invalid.
function parseQuery(query) {
  let terms;
  try {
    terms = [...query.toLowerCase().matchAll(new RegExp(GRAMMAR.term, "g"))].map((match) => termOf(query, match));
  } catch (error) {
    return { matches: () => false, error: error.message };
  }
  terms = terms.filter(({ text, field }) => text || field);
  const texts = terms.flatMap(({ text }) => text || []).sort((a, b) => b.length - a.length);
  const escaped = texts.map((text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replaceAll(" ", GRAMMAR.gap));
  return {
    matches: (episode) => terms.every((term) => matchesField(episode, term) || (term.text && searchedText(episode).includes(term.text))),
    description: terms.map(describeTerm).join(", "),
    pattern: texts.length ? new RegExp(escaped.join("|"), "giu") : null,
  };
}

function termOf(query, [, double, curly, single, sign, number, field, gap, value, word = ""]) {
  if (sign && !NUMBER.test(number)) throw filterError("number", sign);
  if (sign) return { field: sign, value: number };
  const name = value?.replace(new RegExp(GRAMMAR.edges, "g"), "") || value;
  if (gap) return { text: `${field}: ${value}`, field, value: name };
  if (field) {
    const names = GRAMMAR.values[field] ?? [name];
    if (!names.some((known) => known.startsWith(name))) throw filterError("value", field, names.join(", "));
    return { field, value: name };
  }
  if (word.startsWith("“") || (word.startsWith('"') && query.split('"').length % 2 === 0)) throw filterError("quote");
  return { text: (double ?? curly ?? single ?? word).replace(GAP, " ").trim() };
}

const isComparison = (field) => /[<=>]/.test(field);
const describeTerm = ({ text, field, value }) =>
  [field && (isComparison(field) ? `reward${field}${value}` : `${field}:${value}`), text && `“${text}”`].filter(Boolean).join(" or ");

function matchesField(episode, { field, value }) {
  if (!field) return false;
  if (isComparison(field)) return episode.score !== null && compares(episode.score, field, value);
  const errors = Object.keys(episode.errors);
  const names = { end: [episode.end], error: errors.length ? [...errors, "any"] : [], tool: episode.tools.map((name) => name.toLowerCase()) };
  return names[field].some((name) => (field === "tool" ? name === value : name.startsWith(value)));
}

function compares(score, sign, value) {
  const number = Number(value), [, decimals = "", exponent = 0] = value.match(NUMBER);
  const tolerance = decimals.length > 1 ? Number(`0.5000001e${exponent - decimals.length}`) : 0;
  const isEqual = Math.abs(score - number) <= Math.max(tolerance, 1e-9 * Math.abs(number));
  return { "<": score < number, "<=": score <= number, ">": score > number, ">=": score >= number, "!=": !isEqual }[sign] ?? isEqual;
}

function searchedText(episode) {
  const textOf = (content) => (Array.isArray(content) ? content.map((token) => token[0]).join("") : content);
  episode.text ??= episode.blocks
    .map(([label, content]) => (GRAMMAR.spoken.includes(label) ? textOf(content) : ` ${content} `))
    .join("").replace(GAP, " ").toLowerCase();
  return episode.text;
}

// Wraps each match in <mark> elements. A match may span several of the elements.
function highlight(elements, pattern) {
  const nodes = elements.flatMap((element) => [...element.childNodes]).filter((node) => node instanceof Text);
  const text = nodes.map((node) => node.data).join(""), isFound = new Uint8Array(text.length);
  for (const match of text.matchAll(pattern)) isFound.fill(1, match.index, match.index + match[0].length);
  let start = 0;
  for (const node of nodes) {
    const end = start + node.length, parts = [];
    while (start < end) {
      let stop = start;
      while (stop < end && isFound[stop] === isFound[start]) stop += 1;
      parts.push(isFound[start] ? html("mark", {}, text.slice(start, stop)) : text.slice(start, stop));
      start = stop;
    }
    node.replaceWith(...parts);
  }
}
