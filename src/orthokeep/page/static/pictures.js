// Frames, and parts of them, as SVG in the frame's own pixels.

import { element } from "./dom.js";

const TRAINED = ["#4cc9f0", "#80ed99", "#c8a2ff", "#5eead4", "#e8e8e8", "#8fa8ff"];
const TAUGHT = ["#ffb347", "#ff8fab", "#f9f871", "#ff7b6b"];

// What a lesson has added is in warm colours, and so unlike anything that the model came with.
export function colourOf(name, { classes, taught }) {
  const [names, colours] = taught.includes(name) ? [taught, TAUGHT] : [classes, TRAINED];
  return colours[Math.max(names.indexOf(name), 0) % colours.length];
}

export const urlOf = (frame) => `api/frames/${frame}.jpg`;

export const placed = ([x0, y0, x1, y1]) => ({ x: x0, y: y0, width: x1 - x0, height: y1 - y0 });

export function picture({ frame, size: [width, height] }, view = [0, 0, width, height]) {
  const image = element("image", { href: urlOf(frame), width, height });
  return element("svg", { viewBox: view.join(" ") }, image);
}

// A view around a box, which stays inside the frame where it can.
export function around({ box: [x0, y0, x1, y1], size }, margin, aspect = 1) {
  const wanted = Math.max((x1 - x0) / aspect, y1 - y0, 12) * margin;
  const height = Math.min(wanted, Math.max(size[0] / aspect, size[1]));
  const start = (middle, side, room) =>
    side > room ? (room - side) / 2 : Math.min(Math.max(middle - side / 2, 0), room - side);
  const width = height * aspect;
  return [start((x0 + x1) / 2, width, size[0]), start((y0 + y1) / 2, height, size[1]), width, height];
}

export function crop(object) {
  const svg = picture(object, around(object, 1.4));
  svg.classList.add("crop");
  svg.append(element("rect", placed(object.box)));
  return svg;
}

// `pick` makes each detection a button. The small ones lie on top, so that all can be reached.
export function withDetections(frame, objects, model, { pick, letters = 48 } = {}) {
  const svg = picture(frame);
  const fontSize = Math.max(...frame.size) / letters;
  const area = ({ box }) => placed(box).width * placed(box).height;
  const labels = [];
  for (const object of [...objects].sort((a, b) => area(b) - area(a))) {
    const { x, y } = freePlace(object, fontSize, labels);
    const label = { x, y, "font-size": fontSize };
    const controls = pick && {
      role: "button",
      tabindex: 0,
      "aria-label": `Correct this ${object.name}`,
      onclick: () => pick(object),
      onkeydown: (event) => {
        if (!["Enter", " "].includes(event.key)) return;
        event.preventDefault();
        pick(object);
      },
    };
    const parts = [element("rect", placed(object.box)), element("text", label, object.name)];
    svg.append(element("g", { colour: colourOf(object.name, model), ...controls }, parts));
  }
  return svg;
}

// For a name: above its box, or as far below that as the `others` leave room.
function freePlace({ name, box }, size, others) {
  const own = { x: box[0] + 2, y: Math.max(box[1] - size / 4, size), width: 0.65 * size * name.length };
  const touches = ({ x, y, width }) =>
    Math.abs(y - own.y) < 1.4 * size && x < own.x + own.width && own.x < x + width;
  while (others.some(touches)) own.y += size / 4;
  others.push(own);
  return own;
}

export function pointIn(svg, event, size) {
  const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
  return [x, y].map((value, axis) => Math.min(Math.max(value, 0), size[axis]));
}

export const between = ([ax, ay], [bx, by]) =>
  [Math.min(ax, bx), Math.min(ay, by), Math.max(ax, bx), Math.max(ay, by)];

// Calls `move` until the pointer is lifted, and then `end` with whether that was meant.
export function follow(move, end = () => {}) {
  const stop = new AbortController();
  addEventListener("pointermove", move, stop);
  for (const kind of ["pointerup", "pointercancel"]) {
    addEventListener(kind, () => { stop.abort(); end(kind === "pointerup"); }, stop);
  }
}
