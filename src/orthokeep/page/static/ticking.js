// Ticking look-alikes. An answered card gives its place to the best that is not yet shown.

import { attempt, get, post } from "./api.js";
import { $, button, element, fill, plural, toast, write } from "./dom.js";
import { moveBox } from "./editor.js";
import { crop } from "./pictures.js";

const CARDS = 8;

let name = null; // which is empty for "nothing to detect"
let given = [];
let own = []; // the ids of this browser's answers, the latest last
let indexed, hasBoxes;
let work = Promise.resolve();
const skipped = new Set();

const keyOf = (object) => `${object.frame} ${object.box}`;
const cards = () => [...$("cards").children];

export const titleOf = (name) => name || "Nothing to detect";

export function updateTicking(state) {
  const topic = state.topics.find((one) => one.name === name);
  const byOthers = (topic ? topic.right + topic.wrong : 0) !== given.length;
  const room = cards().length < CARDS && state.indexed !== indexed;
  [indexed, hasBoxes] = [state.indexed, state.model.has_boxes];
  if (name !== null && (byOthers || room)) return refill();
}

function open() {
  name = new URLSearchParams(location.hash.slice(1)).get("name");
  [given, own] = [[], []];
  $("ticking").hidden = name === null;
  $("camera").hidden = name !== null;
  $("cards").replaceChildren();
  if (name === null) return;
  write($("question"), name ? `Which of these are “${name}”?` : "Which of these are nothing to detect?");
  Object.assign($("no-cards"), { hidden: false, textContent: "Looking for look-alikes…" });
  $("ticking").scrollIntoView({ block: "nearest" });
  refill().then(() => cards()[0]?.focus());
}

// One at a time, so that two quick answers do not bring the same card.
function refill() {
  return (work = work.then(attempt(async () => {
    if (name === null) return;
    const [asked, done] = [name, cards().filter((one) => one.done)];
    const query = new URLSearchParams({ name, count: 2 * CARDS + skipped.size });
    const { objects, answers } = await get(`lookalikes?${query}`);
    if (asked !== name) return;
    const shown = new Set(cards().map((one) => keyOf(one.object)));
    const frames = new Set(cards().filter((one) => !one.done).map((one) => one.object.frame));
    const unseen = objects.filter((one) => !shown.has(keyOf(one)) && !skipped.has(keyOf(one)));
    // Two boxes in one frame may be one object.
    const fresh = unseen.filter((one) => !frames.has(one.frame) && frames.add(one.frame));
    for (const old of done) {
      const [focused, next] = [old.contains(document.activeElement), fresh.shift()];
      const successor = next && card(next);
      if (successor) old.replaceWith(successor);
      else old.remove();
      if (focused) (successor ?? cards()[0])?.focus();
    }
    if (!answers.some((one) => one.right)) $("cards").replaceChildren();
    $("cards").append(...fresh.slice(0, CARDS - cards().length).map(card));
    showGiven((given = answers));
  })));
}

function card(object) {
  const made = element("li", { class: "card", tabindex: 0, "aria-label": "A look-alike" });
  const finishing = (answer) => async () => {
    if (made.classList.contains("busy")) return;
    const [focused, all] = [made.contains(document.activeElement), cards()];
    made.classList.add("busy");
    if (focused) all[(all.indexOf(made) + 1) % all.length].focus({ preventScroll: true });
    const result = await answer().catch((error) => toast(error.message));
    if (!result) return made.classList.remove("busy");
    if (result.id) own.push(result.id);
    made.done = true;
    refill();
  };
  const tick = (right) => finishing(() => post("answers", { frame: object.frame, box: object.box, name, right }));
  made.object = object;
  made.keys = {
    y: tick(true),
    n: tick(false),
    m: finishing(() => moveBox(object, name)),
    s: finishing(async () => skipped.add(keyOf(object))),
  };
  const controls = [
    button("✓ Right", made.keys.y, "good"),
    button("✕ Wrong", made.keys.n, "bad"),
    Object.assign(button("Move box", made.keys.m), { disabled: hasBoxes === false }),
    button("Skip", made.keys.s),
  ];
  made.append(crop(object), element("div", {}, controls));
  return made;
}

async function withdraw(ids) {
  await post("answers/withdraw", { ids });
  own = own.filter((id) => !ids.includes(id));
  await refill();
}

function showGiven(answers) {
  const right = answers.filter((one) => one.right).length;
  $("no-cards").hidden = cards().length > 0;
  write($("no-cards"), right
    ? "There are no more look-alikes for now. More will come with new frames."
    : "There is no example yet. Go back to the camera, and draw a box around one.");
  $("take-back").disabled = !own.length;
  write($("given-title"), `${plural(answers.length, "answer")}: ${right} right, ${answers.length - right} wrong`);
  const takeBack = (one) => element("button",
    { class: one.right ? "good" : "bad", onclick: attempt(() => withdraw([one.id])) },
    crop(one), `${one.right ? "✓" : "✕"} Take back`);
  fill($("given"), answers, () => answers.map((one) => element("li", {}, takeBack(one))).reverse());
}

$("take-back").onclick = attempt(() => withdraw(own.slice(-1)));
$("forget").onclick = attempt(async () => {
  if (!confirm(`Take back ${plural(given.length, "answer")}? The model keeps what it has learned.`)) return;
  await withdraw(given.map((one) => one.id));
  location.hash = "";
});
$("ticking").onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const [all, key] = [cards(), event.key.toLowerCase()];
  const current = all.find((one) => one.contains(document.activeElement));
  const across = all.filter((one) => one.offsetTop === all[0].offsetTop).length;
  const step = { arrowleft: -1, arrowright: 1, arrowup: -across, arrowdown: across }[key];
  if (key === "z") $("take-back").click();
  else if (step && current) all[all.indexOf(current) + step]?.focus();
  else if (current?.keys[key]) event.repeat || current.keys[key]();
  else return;
  event.preventDefault();
};
addEventListener("hashchange", open);
open();
