// The unfamiliar groups, the answers by name, and the history.

import { attempt, post } from "./api.js";
import { $, button, element, empty, fill, plural, toast, write } from "./dom.js";
import { nameObject } from "./editor.js";
import { crop } from "./pictures.js";
import { titleOf } from "./ticking.js";

const megabytes = (bytes) => (bytes / 1e6).toLocaleString([], { maximumFractionDigits: 1 });

export function updateSidebar(state) {
  const waiting = state.topics.reduce((sum, topic) => sum + topic.waiting, 0);
  $("notice").hidden = !state.new || waiting > 0 || Boolean(state.lesson);
  $("learn").disabled = !state.topics.some((topic) => topic.waiting) || Boolean(state.lesson);
  $("download").hidden = $("room").hidden = !state.topics.length;
  write($("learn"), waiting ? `Learn ${plural(waiting, "answer")}` : "Learn");
  write($("room"), `Their frames take ${megabytes(state.kept.bytes)} of ${megabytes(state.kept.most)} MB. ` +
    "When that is full, those learned longest ago are dropped.");
  fill($("groups"), state.groups, () => groups(state.groups));
  fill($("topics"), state.topics, () => topics(state.topics));
  fill($("history"), [state.history, state.can_undo], () => history(state));
  $("look").onclick = () => nameObject(state.groups.find((one) => one.notable).objects[0]);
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
  const row = ({ name, right, wrong, waiting }) => element("li", {},
    element("div", {}, element("strong", {}, titleOf(name)),
      element("span", { class: "muted small" }, `${right} right, ${wrong} wrong${waiting ? "" : ", nothing left to learn"}`)),
    element("a", { class: "button", href: `#${new URLSearchParams({ name })}` }, "Look-alikes"));
  return element("ul", { class: "rows" }, all.map(row));
}

function history({ history: entries, can_undo: canUndo }) {
  if (!entries.length) return empty("This model has had no lesson yet.");
  const undo = (entry) => attempt(async () => {
    if (!confirm(`Undo this? ${entry.text}`)) return;
    await post("undo", { id: entry.id });
    toast("The model is as it was before.");
  });
  const when = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const row = (entry, index) => element("li", {},
    element("div", {}, entry.text, element("span", { class: "muted small" }, when(entry.time))),
    index === 0 && canUndo && button("Undo", undo(entry)));
  return element("ol", { class: "rows" }, [...entries].reverse().map(row));
}

$("learn").onclick = attempt(async () => {
  await post("lessons");
  location.hash = "";
  $("learn").blur(); // so that the lesson takes the focus
});
