// Builds elements, and formats numbers.
// Text from a run is untrusted, so it is always inserted as a text node and never as markup.

const $ = (selector) => document.querySelector(selector);
const $$ = (selector) => [...document.querySelectorAll(selector)];

// Sets an element's attributes and appends its children. A function value is added as an event listener.
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) element.append(child);
  return element;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const setChildren = (selector, ...children) => $(selector).replaceChildren(fill(new DocumentFragment(), {}, children));
const option = (value, text = value) => html("option", { value }, text);

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const formatCount = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

// Writes `digits` significant digits, and all of a whole part, as format_number() in formatting.py does.
function formatNumber(number, digits = 4) {
  const size = Math.abs(number), rounded = Number(number.toPrecision(digits));
  if (size && (size < 1e-4 || size >= 1e9)) return rounded.toExponential().replace("+", "");
  return (size < 10 ** (digits - 1) ? rounded + 0 : Math.round(number)).toLocaleString("en", { maximumFractionDigits: 15 });
}

const formatGain = (number) => (number > -5e-4 ? "+" : "-") + (Math.abs(number) < 1000 ? Math.abs(number).toFixed(3) : formatNumber(Math.abs(number)));
