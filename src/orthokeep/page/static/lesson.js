// A lesson: its progress, its verdict for the operator to decide on, and what was decided.

import { attempt, me, post } from "./api.js";
import { $, button, element, fill, plural, write } from "./dom.js";
import { crop, withDetections } from "./pictures.js";

const TITLES = { learning: "Learning…", ready: "The lesson is ready", failed: "The lesson failed" };

let last;
let decided; // the id of the last decision that this browser knows of

export function updateLesson({ lesson, model, decisions }) {
  const now = lesson && `${lesson.id} ${lesson.status}`;
  const focused = [$("lesson"), $("history"), $("next-lesson")].some((one) => one.contains(document.activeElement));
  const unfocused = focused || document.activeElement === document.body;
  $("lesson").hidden = !lesson;
  if (lesson) {
    write($("lesson-title"), TITLES[lesson.status]);
    fill($("lesson-body"), now, () => BODIES[lesson.status](lesson, model));
    $("outcome").hidden = true;
  }
  if (lesson?.status === "learning") {
    write($("step"), lesson.step);
    if (lesson.progress) $("progress").value = lesson.progress;
    else $("progress").removeAttribute("value");
  }
  if (lesson && now !== last && unfocused) $("lesson-title").focus();
  const decision = decisions.at(-1) ?? { id: 0 };
  if (!lesson && decision.id > decided) announce(decision, unfocused);
  if (!lesson || decided === undefined) decided = decision.id;
  last = now;
}

function announce({ kind, text, author }, takesFocus) {
  const effect = kind === "accepted" ? " The new model is now detecting, and the history can undo that." : "";
  $("outcome").className = `banner ${kind === "accepted" ? "good" : "fair"}`;
  $("outcome").hidden = false;
  write($("outcome-text"), `${author === me ? "" : "In another browser: "}${text}${effect}`);
  if (takesFocus) $("outcome").focus();
}

$("outcome-close").onclick = () => {
  $("outcome").hidden = true;
  ($("camera").hidden ? $("take-back") : $("pause")).focus();
};

const discard = (lesson, keep) => post(`lessons/${lesson.id}/discard`, { keep });

const accept = (lesson) => attempt(async () => {
  await post(`lessons/${lesson.id}/accept`);
  location.hash = "";
});

const goOn = (lesson, name) => attempt(async () => {
  await discard(lesson, true);
  location.hash = new URLSearchParams({ name });
});

function choices(lesson) {
  const { tone, harmful, changed, suspects, more } = lesson.result;
  const [sound, wanting] = [tone !== "bad", Object.keys(more).find((name) => more[name]) ?? lesson.names[0]];
  const takeBack = attempt(async () => {
    await post("answers/withdraw", { ids: suspects.map((one) => one.id) });
    await discard(lesson, true);
  });
  const main = sound ? "accept" : suspects.length ? "take back" : harmful ? "discard" : "go on";
  const choice = (key, text, work) => button(text, work, key === main ? "primary" : "");
  return element("div", { class: "bar" },
    suspects.length > 0 && choice("take back", `Take back ${plural(suspects.length, "answer")}`, takeBack),
    changed && choice("accept", sound ? "Accept" : "Accept anyway", accept(lesson)),
    wanting !== undefined && choice("go on", "Give more answers", goOn(lesson, wanting)),
    choice("discard", "Discard", attempt(() => discard(lesson, false))),
    element("span", { class: "muted small" }, "If you discard it, its answers are set aside."));
}

const BODIES = {
  learning: (lesson) => [
    element("p", { id: "step" }),
    element("progress", { id: "progress", "aria-labelledby": "step" }),
    element("p", { class: "muted" }, "The old model keeps detecting meanwhile."),
    button("Stop", attempt(() => discard(lesson, true))),
  ],
  failed: (lesson) => [
    element("p", { class: "banner bad" }, lesson.error),
    element("p", { class: "muted" }, "The model is as it was, and your answers are kept."),
    button("Close", attempt(() => discard(lesson, true))),
  ],
  ready(lesson, model) {
    const { tone, verdict, findings, doubts, frames, changes, suspects, new_classes: added } = lesson.result;
    const learned = { ...model, taught: [...model.taught, ...added] };
    const stage = (frame, objects) =>
      element("div", { class: "stage" }, withDetections(frame, objects, learned, { letters: 30 }));
    return [
      element("p", { class: `banner ${tone}` }, element("strong", {}, verdict)),
      element("ul", { class: "findings" }, [...doubts, ...findings].map((text) => element("li", {}, text))),
      choices(lesson),
      suspects.length > 0 && element("h3", {}, "Answers to take back"),
      element("ul", { class: "given suspects" },
        suspects.map((one) => element("li", { class: "small" }, crop(one), one.text))),
      ...changes.map(([text, src]) =>
        element("figure", { class: "changes" }, element("figcaption", {}, text), element("img", { src, alt: "" }))),
      element("div", { class: "pairs" },
        element("h3", {}, "Before"), element("h3", {}, "After"),
        frames.flatMap((frame) => [stage(frame, frame.before), stage(frame, frame.after)])),
    ];
  },
};
