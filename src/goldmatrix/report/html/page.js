"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const SIGNS = { passed: "✓", failed: "✗", unrun: "?", emulated: "≈", aside: "–" };

// Children that are strings become text nodes, so nothing in a result can become markup.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(3)) if (child) node.append(child);
  return node;
}
const tag = (name, attributes, ...children) => fill(document.createElement(name), attributes, children);
const shape = (name, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);
const number = (value) => value.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const state = (kind, word) => tag("span", { class: `state ${kind}` }, `${SIGNS[kind]} ${word}`);
const remark = (kind, [first, rest]) =>
  tag("div", { class: `remark ${kind}` }, tag("p", {}, tag("strong", {}, first)), rest && tag("p", {}, rest));

function margin(value) {
  if (value < 0) return "";
  if (value >= 1e300) return "∞";
  return value <= 1 ? `${Math.round(value * 100)}%` : `${value < 1e9 ? number(value) : value.toExponential(1)}×`;
}
