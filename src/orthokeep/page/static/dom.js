// Building elements. Strings become text nodes, so a name is never read as markup.

const SVG = new Set(["svg", "g", "image", "rect", "circle", "text"]);

export const $ = (id) => document.getElementById(id);

export function element(tag, attributes = {}, ...children) {
  const made = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  set(made, attributes);
  made.append(...children.flat().filter(Boolean));
  return made;
}

export function set(target, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) target[name] = value;
    else if (name === "colour") target.style.setProperty("--colour", value);
    else if (value !== false) target.setAttribute(name, value);
  }
}

export const button = (text, onclick, kind = "") =>
  element("button", { type: "button", class: kind, onclick }, text);

export const empty = (text) => element("p", { class: "empty" }, text);

export const plural = (count, word) => `${count.toLocaleString()} ${word}${count === 1 ? "" : "s"}`;

// Screen readers announce a live region whenever it is written to.
export function write(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

const shown = new WeakMap();

// Rebuilding at every poll would take the focus away, and swallow taps.
export function fill(target, data, build) {
  const key = JSON.stringify(data);
  if (shown.get(target) === key) return;
  shown.set(target, key);
  const controls = () => [...target.querySelectorAll("button, a, input, [tabindex]")];
  const focused = controls().indexOf(document.activeElement);
  target.replaceChildren(...[build()].flat().filter(Boolean));
  controls()[focused]?.focus({ preventScroll: true });
}

let toastTimer;

export function toast(text) {
  $("toast").hidden = false;
  $("toast").textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("toast").hidden = true), 7000);
}
