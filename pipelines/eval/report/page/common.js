// The page's data, and helpers. User text is inserted only as text nodes.

const $ = (selector) => document.querySelector(selector);
const content = JSON.parse($("#content").textContent);
const SVG_TAGS = ["svg", "g", "image", "polyline", "circle", "path", "line", "text"];
const RESULT_COLOUR_COUNT = 8;

function createElement(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.includes(tag)
    ? document.createElementNS($("#map").namespaceURI, tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value);
  }
  element.append(...children);
  return element;
}

const createBadge = (kind) => createElement("span", { class: "kind", "data-kind": kind }, kind);
const decodeBase64 = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
const formatNumber = (value, scale, digits) => (value === null ? "–" : (scale * value).toFixed(digits));
const getColourStyle = (result) => `--result: var(--result-${content.results.indexOf(result) % RESULT_COLOUR_COUNT})`;

// Returns the largest of 1, 2 and 5 times a power of ten that does not exceed `value`.
function roundDownToTick(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([5, 2].find((factor) => factor * power <= value) ?? 1);
}

// Scrolls `container`, and not the page, until `row` is visible below the sticky header.
function revealRow(container, row) {
  const bounds = row.getBoundingClientRect();
  const top = container.querySelector("th").getBoundingClientRect().bottom;
  const bottom = container.getBoundingClientRect().top + container.clientTop + container.clientHeight;
  if (bounds.top < top) container.scrollTop -= Math.ceil(top - bounds.top);
  else if (bounds.bottom > bottom) container.scrollTop += Math.ceil(bounds.bottom - bottom);
}
