// The unfamiliar groups, the answers by name, and the history.

import { attempt, post } from "./api.js";
import { $, button, element, empty, fill, plural, write } from "./dom.js";
import { nameObject } from "./editor.js";
import { crop } from "./pictures.js";
import { titleOf } from "./ticking.js";

const megabytes = (bytes) => (bytes / 1e6).toLocaleString([], { maximumFractionDigits: 1 });

const leftOut = new Set(); // the names that the operator has taken out of the next lesson
let latest;

const chosen = () => latest.topics.filter((one) => one.waiting && !leftOut.has(one.name));

export function updateSidebar(state) {
  latest = state;
  $("notice").hidden = !state.notice;
  $("download").hidden = !state.topics.some((one) => one.right);
  $("room").hidden = !state.topics.length;
  write($("room"), `Their frames take ${megabytes(state.kept.bytes)} of ${megabytes(state.kept.most)} MB. ` +
    "When that is full, those learned longest ago are dropped.");
  fill($("groups"), state.groups, () => groups(state.groups));
  fill($("topics"), state.topics, () => topics(state.topics));
  fill($("history"), [state.history, state.decisions, state.can_undo], () => history(state));
  nextLesson();
}

function nextLesson() {
  const waiting = latest.topics.filter((one) => one.waiting);
  const count = chosen().reduce((sum, topic) => sum + topic.waiting, 0);
  const choice = ({ name, waiting: answers }) => {
    const onchange = () => {
      if (!leftOut.delete(name)) leftOut.add(name);
      nextLesson();
    };
    const box = element("input", { type: "checkbox", checked: !leftOut.has(name), onchange });
    return element("label", {}, box, `${titleOf(name)} (${answers})`);
  };
  $("learn").disabled = !count || Boolean(latest.lesson);
  write($("learn"), count ? `Learn ${plural(count, "answer")}` : "Learn");
  fill($("chosen"), waiting, () => waiting.map(choice));
}

function groups(all) {
  if (!all) return empty("Too few frames have come to tell.");
  const notable = all.filter((one) => one.notable);
  const others = all.filter((one) => !one.notable);
  const rest = element("details", {},
    element("summary", {}, `${plural(others.length, "group")} of less note`), others.map(group));
  return [
    notable.length
      ? element("p", { class: "muted" }, "Tap a good example to name it.")
      : empty("Nothing unfamiliar keeps coming."),
    ...notable.map(group),
    others.length > 0 && rest,
  ];
}

function group({ objects, count, taken_for: takenFor }) {
  const thumbnail = (object) => element("li", {},
    element("button", { "aria-label": "Name this object", onclick: () => nameObject(object) }, crop(object)));
  return element("div", { class: "group" },
    element("p", {}, element("strong", {}, plural(count, "object")),
      element("span", { class: "tag" }, takenFor ? `taken for ${takenFor}` : "not detected")),
    element("ul", { class: "thumbs" }, objects.map(thumbnail)));
}

function topics(all) {
  if (!all.length) return empty("None yet. Pick an unfamiliar object, tap a detection or draw a box.");
  const answered = ({ name, right, wrong, waiting }) => element("li", {},
    element("div", {}, element("strong", {}, titleOf(name)),
      element("span", { class: "muted small" }, `${right} right, ${wrong} wrong${waiting ? "" : ", nothing left to learn"}`)),
    element("a", { class: "button", href: `#${new URLSearchParams({ name })}` }, "Look-alikes"));
  const aside = ({ name, set_aside: count }) => element("li", { class: "aside" },
    element("span", { class: "muted small" }, `${plural(count, "answer")} set aside`),
    button("Use again", attempt(() => post("answers/restore", { name }))),
    button("Delete", attempt(async () => {
      if (confirm(`Delete ${plural(count, "answer")} for good?`)) await post("answers/delete-set-aside", { name });
    }), "danger"));
  return element("ul", { class: "rows" }, all.flatMap((one) => [answered(one), one.set_aside > 0 && aside(one)]));
}

function history({ history: entries, decisions, can_undo: canUndo }) {
  const all = [...entries, ...decisions.filter((one) => one.kind !== "accepted")];
  if (!all.length) return empty("This model has had no lesson yet.");
  const undo = (entry) => attempt(async () => {
    if (!confirm(`Undo this? ${entry.text}`)) return;
    await post("undo", { id: entry.id });
  });
  const when = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const row = (entry) => element("li", {},
    element("div", {}, entry.text, element("span", { class: "muted small" }, when(entry.time))),
    entry === entries.at(-1) && canUndo && button("Undo", undo(entry)));
  return element("ol", { class: "rows" }, all.sort((a, b) => new Date(a.time) - new Date(b.time)).reverse().map(row));
}

$("learn").onclick = attempt(async () => {
  await post("lessons", { names: chosen().map((one) => one.name) });
  location.hash = "";
});
$("look").onclick = () => nameObject(latest.notice);
