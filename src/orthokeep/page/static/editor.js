// The dialog in which one box is fitted, and given a name.

import { post } from "./api.js";
import { $, button, element, set } from "./dom.js";
import { around, between, follow, picture, placed, pointIn } from "./pictures.js";

const CORNERS = [[0, 1], [2, 1], [2, 3], [0, 3]];
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const SMALLEST = 3; // pixels

let known = [];
let hasBoxes = true;

export function updateEditor(state) {
  const named = state.topics.map((topic) => topic.name).filter(Boolean);
  known = [...new Set([...named, ...state.model.classes])];
  hasBoxes = state.model.has_boxes;
}

export async function nameObject(object, { drawn = false } = {}) {
  const title = object.name ? `The model calls this ${object.name}. What is it?` : "What is this?";
  const answer = await edit(object, { title, confirm: "Find look-alikes", drawn });
  if (answer) location.hash = new URLSearchParams({ name: answer.name });
}

// Confirms a look-alike, or an earlier answer that it `replaces`, with a better box.
export const moveBox = (object, name, replaces) =>
  edit(object, { title: "Move the box", confirm: "It is right like this", name, replaces, drawn: true });

function edit(object, { title, confirm, name, replaces, drawn }) {
  const naming = name === undefined;
  const { svg, outline, box } = movable(object, drawn);
  $("editor-title").textContent = title;
  $("confirm").textContent = confirm;
  $("editor-stage").replaceChildren(svg);
  $("editor-hint").hidden = !hasBoxes;
  $("editor-error").hidden = true;
  $("naming").hidden = !naming;
  $("nothing").hidden = !naming || !hasBoxes;
  Object.assign($("name"), { value: "", required: naming });
  showKnown();
  $("editor").showModal();
  (naming ? $("name") : outline).focus();

  return new Promise((resolve) => {
    async function save(chosen) {
      try {
        resolve(await post("answers", { frame: object.frame, box: box(), name: chosen, right: true, replaces }));
        $("editor").close();
      } catch (error) {
        complain(error.message);
      }
    }
    $("editor").querySelector("form").onsubmit = (event) => {
      event.preventDefault();
      if (!naming || $("name").value.trim()) save(name ?? $("name").value);
      else complain("A name needs more than spaces.");
    };
    $("nothing").onclick = () => save("");
    $("cancel").onclick = () => $("editor").close();
    $("editor").onclose = () => resolve(null);
  });
}

const complain = (text) => Object.assign($("editor-error"), { hidden: false, textContent: text });

// The names that fit what is typed. They are one stop for Tab, and the arrows go among them.
function showKnown() {
  const typed = $("name").value.trim().toLowerCase();
  const fitting = known.filter((one) => one.toLowerCase().includes(typed));
  const chip = (one, place) =>
    Object.assign(button(one, () => ($("name").value = one)), { tabIndex: place ? -1 : 0 });
  $("known").replaceChildren(...fitting.map(chip));
}

$("name").oninput = showKnown;
$("known").onkeydown = (event) => {
  const [x, y] = ARROWS[event.key] ?? [];
  if (x === undefined) return;
  event.preventDefault();
  event.target[x + y > 0 ? "nextElementSibling" : "previousElementSibling"]?.focus();
};

function movable(object, drawn) {
  const { size } = object;
  const margin = drawn ? 3 : 2.2;
  let view = around(object, margin, 1.6);
  const svg = picture(object, view);
  const outline = element("rect", { class: "movable", tabindex: 0, "aria-label": "The box" });
  const handles = CORNERS.map(() => element("circle", { class: "handle", r: view[3] / 55 }));
  let box;

  function place(next) {
    if (box && Math.min(next[2] - next[0], next[3] - next[1]) < SMALLEST) return;
    box = next.map((value, side) => Math.min(Math.max(value, 0), size[side % 2]));
    set(outline, placed(box));
    CORNERS.forEach(([x, y], corner) => set(handles[corner], { cx: box[x], cy: box[y] }));
  }

  function shift(from, offset) {
    const allowed = offset.map((step, axis) =>
      Math.min(Math.max(step, -from[axis]), size[axis] - from[axis + 2]));
    place(from.map((value, side) => value + allowed[side % 2]));
  }

  outline.onpointerdown = (down) => {
    const [from, start] = [box, pointIn(svg, down, size)];
    follow((event) => shift(from, pointIn(svg, event, size).map((value, axis) => value - start[axis])));
  };
  CORNERS.forEach(([x, y], corner) => {
    handles[corner].onpointerdown = () => {
      const opposite = [box[2 - x], box[4 - y]];
      follow((event) => place(between(opposite, pointIn(svg, event, size))));
    };
  });
  outline.onkeydown = (event) => {
    if (event.key === "Enter") $("confirm").click();
    if (event.key !== "Enter" && !(event.key in ARROWS)) return;
    event.preventDefault();
    const [x, y] = (ARROWS[event.key] ?? [0, 0]).map((sign) => (sign * view[3]) / 60);
    if (event.shiftKey) place([box[0], box[1], box[2] + x, box[3] + y]);
    else shift(box, [x, y]);
    const inView = [0, 1].every((axis) => box[axis] >= view[axis] && box[axis + 2] <= view[axis] + view[axis + 2]);
    if (!inView) set(svg, { viewBox: (view = around({ box, size }, margin, 1.6)).join(" ") });
  };
  place(object.box);
  if (hasBoxes) svg.append(outline, ...handles);
  return { svg, outline, box: () => box };
}
