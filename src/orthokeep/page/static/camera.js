// The newest frame, or the one that the operator holds, with its detections and counts.

import { attempt, get } from "./api.js";
import { $, element, empty, fill, plural, set, write } from "./dom.js";
import { nameObject } from "./editor.js";
import { between, colourOf, follow, placed, pointIn, urlOf, withDetections } from "./pictures.js";

const DRAG = 12; // screen pixels, from which a press draws a box
const MOST_ROWS = 12;

let state, shown;
let held = false;
let pressed = false;

export async function updateCamera(latest) {
  const replaced = state && state.model.id !== latest.model.id;
  state = latest;
  // A frame that stays is shown as the new model sees it.
  if (replaced && shown) shown = await get(`frames/${shown.frame}`).catch(() => undefined);
  held &&= Boolean(shown);
  if (!held && state.frame && state.frame.frame !== shown?.frame) await loaded(state.frame);
  if (!held && !pressed) shown = state.frame ?? shown;
  render();
}

// Showing a frame before its picture has come would flicker.
const loaded = (frame) => Object.assign(new Image(), { src: urlOf(frame.frame) }).decode().catch(() => {});

function render() {
  const { model, source } = state;
  write($("pause"), held ? "Show the newest" : "Pause");
  write($("draw"), model.has_boxes ? "Draw a box" : "Name this frame");
  write($("frame-name"), shown?.name ?? "Camera");
  for (const id of ["previous", "pause", "next", "draw"]) $(id).disabled = !shown;
  $("next").disabled ||= !held;
  $("counts").hidden = $("stage-hint").hidden = !shown;
  if (!shown) {
    const text = source.status === "failed" ? "There are no frames yet." : "Waiting for the first frame…";
    return fill($("stage"), text, () => empty(text));
  }
  const drawing = model.has_boxes ? " Drag a box around anything that was missed." : "";
  write($("stage-hint"), `Tap a detection to correct it.${drawing}`);
  fill($("stage"), [shown, model], () => stage(shown, model));
  counts();
}

function stage(frame, model) {
  let drew = false;
  const pick = (object) => drew || nameObject({ ...frame, ...object });
  const svg = withDetections(frame, frame.objects, model, { pick });
  svg.addEventListener("keydown", () => hold(true));
  svg.classList.toggle("drawable", model.has_boxes);
  svg.onpointerdown = (down) => {
    const start = pointIn(svg, down, frame.size);
    const outline = element("rect");
    let box;
    [pressed, drew] = [true, false];
    follow(
      (event) => {
        drew ||= model.has_boxes && Math.hypot(event.x - down.x, event.y - down.y) > DRAG;
        if (!drew) return;
        box = between(start, pointIn(svg, event, frame.size));
        set(outline, placed(box));
        svg.append(outline);
      },
      (meant) => {
        pressed = false;
        outline.remove();
        if (drew && meant) nameObject({ frame: frame.frame, size: frame.size, box }, { drawn: true });
        setTimeout(() => (drew = false)); // after the click that ends a drag
      },
    );
  };
  return svg;
}

function counts() {
  const { classes } = state.model;
  const here = (name) => shown.objects.filter((one) => one.name === name).length;
  const counted = state.passed ?? state.counts;
  const total = (name) => (Object.hasOwn(counted, name) ? counted[name] : 0);
  const names = classes.length > MOST_ROWS ? classes.filter((one) => here(one) || total(one)) : classes;
  const rows = names.map((name) => [name, here(name), total(name)]);
  write($("counted"), state.passed ? "Passed since the start" : `Last ${plural(state.indexed, "frame")}`);
  fill($("counts").tBodies[0], rows, () =>
    rows.map(([name, ...numbers]) => element("tr", {},
      element("th", {}, element("span", { class: "swatch", colour: colourOf(name, state.model) }), name),
      numbers.map((number) => element("td", {}, number.toLocaleString())))));
}

function hold(value) {
  held = value;
  if (!held) shown = state.frame ?? shown;
  render();
}

const step = (by) => attempt(async () => {
  held = true;
  const frame = await get(`frames/${shown.frame}?step=${by}`);
  await loaded(frame);
  shown = frame;
  render();
});

$("previous").onclick = step(-1);
$("next").onclick = step(1);
$("pause").onclick = () => hold(!held);
// With no pointer, a box starts in the middle, and is moved in the dialog.
$("draw").onclick = () => {
  const shares = state.model.has_boxes ? [0.33, 0.33, 0.67, 0.67] : [0, 0, 1, 1];
  const box = shares.map((share, side) => share * shown.size[side % 2]);
  nameObject({ frame: shown.frame, size: shown.size, box }, { drawn: true });
};
