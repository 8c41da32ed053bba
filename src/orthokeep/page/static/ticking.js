// Ticking look-alikes. An answered card gives its place to the best that is not yet shown.

import { ask, attempt, post } from "./api.js";
import { $, button, element, fill, plural, toast, write } from "./dom.js";
import { moveBox } from "./editor.js";
import { crop } from "./pictures.js";

const RENEWAL = 2000; // milliseconds, after which the device is asked again which cards still hold
const MOST_SKIPPED = 500;

let name = null; // which is empty for "nothing to detect"
let given = [];
let hasBoxes;
let renewed = 0;
let work = Promise.resolve();
const skipped = [];

const packed = ({ frame, size, box }) => [frame, size, box];
const keyOf = (object) => String(packed(object));
const own = () => given.filter((one) => one.own).map((one) => one.id);
const cards = () => [...$("cards").children];

export const titleOf = (name) => name || "Nothing to detect";

export function updateTicking(state) {
  const topic = state.topics.find((one) => one.name === name);
  const byOthers = (topic ? topic.right + topic.wrong : 0) !== given.length;
  hasBoxes = state.model.has_boxes;
  write($("worth"), !topic ? "" : topic.more
    ? `About ${plural(topic.more, "more answer")} ${topic.more === 1 ? "is" : "are"} worth giving.`
    : "That is enough for a lesson.");
  if (name !== null && (byOthers || Date.now() - renewed > RENEWAL)) return refill();
}

function open() {
  name = new URLSearchParams(location.hash.slice(1)).get("name");
  given = [];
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
  return (work = work.then(async () => {
    if (name === null) return;
    const [asked, before] = [name, cards()];
    const held = before.filter((one) => !one.done).map((one) => packed(one.object));
    renewed = Date.now();
    const { objects, answers } = await ask("cards", { name, held, skipped: skipped.slice(-MOST_SKIPPED) });
    if (asked !== name) return;
    const [shown, dealt] = [before.map((one) => keyOf(one.object)), objects.map(keyOf)];
    const fresh = objects.filter((one) => !shown.includes(keyOf(one)));
    for (const old of before.filter((one) => !dealt.includes(keyOf(one.object)))) {
      const [focused, next] = [old.contains(document.activeElement), fresh.shift()];
      const successor = next && card(next);
      if (successor) old.replaceWith(successor);
      else old.remove();
      if (focused) (successor ?? cards()[0])?.focus();
    }
    $("cards").append(...fresh.map(card));
    showGiven((given = answers));
  }).catch((error) => write($("no-cards"), error.message)));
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
    made.done = true;
    refill();
  };
  const tick = (right) => finishing(() => post("answers", { frame: object.frame, box: object.box, name, right }));
  made.object = object;
  made.keys = {
    y: tick(true),
    n: tick(false),
    m: finishing(() => moveBox(object, name)),
    s: finishing(async () => skipped.push(packed(object))),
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
  await refill();
}

function showGiven(answers) {
  const right = answers.filter((one) => one.right).length;
  $("no-cards").hidden = cards().length > 0;
  write($("no-cards"), right
    ? "There are no more look-alikes for now. More will come with new frames."
    : "There is no example yet. Go back to the camera, and draw a box around one.");
  $("take-back").disabled = $("forget").disabled = !own().length;
  write($("given-title"), `${plural(answers.length, "answer")}: ${right} right, ${answers.length - right} wrong`);
  const takeBack = (one) => element("button",
    { class: one.right ? "good" : "bad", onclick: attempt(() => withdraw([one.id])) },
    crop(one), `${one.right ? "✓" : "✕"} ${one.own ? "Take back" : "Set aside"}`);
  fill($("given"), answers, () => answers.map((one) => element("li", {}, takeBack(one))).reverse());
}

$("take-back").onclick = attempt(() => withdraw(own().slice(-1)));
$("forget").onclick = attempt(async () => {
  if (!confirm(`Take back ${plural(own().length, "answer")}? The model keeps what it has learned.`)) return;
  await withdraw(own());
  if (!given.length) location.hash = "";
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
