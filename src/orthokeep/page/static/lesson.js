// A lesson: its progress, and then its verdict, for the operator to accept or discard.

import { attempt, post } from "./api.js";
import { $, button, element, fill, toast, write } from "./dom.js";
import { withDetections } from "./pictures.js";

const TITLES = { learning: "Learning…", ready: "The lesson is ready", failed: "The lesson failed" };

let last;

export function updateLesson({ lesson, model }) {
  const now = lesson && `${lesson.id} ${lesson.status}`;
  $("lesson").hidden = !lesson;
  if (lesson) {
    write($("lesson-title"), TITLES[lesson.status]);
    fill($("lesson-body"), now, () => BODIES[lesson.status](lesson, model.classes));
  }
  if (lesson?.status === "learning") {
    write($("step"), lesson.step);
    if (lesson.progress) $("progress").value = lesson.progress;
    else $("progress").removeAttribute("value");
  }
  if (lesson && now !== last && document.activeElement === document.body) $("lesson-title").focus();
  last = now;
}

const discard = (lesson, text) => button(text, attempt(() => post(`lessons/${lesson.id}/discard`)));

const accept = (lesson) => attempt(async () => {
  await post(`lessons/${lesson.id}/accept`);
  toast("The new model is now detecting. You can undo that in the history.");
  location.hash = "";
});

const BODIES = {
  learning: (lesson) => [
    element("p", { id: "step" }),
    element("progress", { id: "progress", "aria-labelledby": "step" }),
    element("p", { class: "muted" }, "The old model keeps detecting meanwhile."),
    discard(lesson, "Stop"),
  ],
  failed: (lesson) => [
    element("p", { class: "banner bad" }, lesson.error),
    element("p", { class: "muted" }, "The model is as it was, and your answers are kept."),
    discard(lesson, "Close"),
  ],
  ready(lesson, classes) {
    const { tone, verdict, findings, doubts, frames, changes, harmful } = lesson.result;
    const all = [...classes, ...lesson.result.new_classes];
    const stage = (frame, objects) =>
      element("div", { class: "stage" }, withDetections(frame, objects, all, { letters: 30 }));
    return [
      element("p", { class: `banner ${tone}` }, element("strong", {}, verdict)),
      element("ul", { class: "findings" }, findings.map((text) => element("li", {}, text))),
      ...doubts.map((text) => element("p", { class: "banner fair" }, `Doubt: ${text}`)),
      element("div", { class: "bar" },
        button(harmful ? "Accept anyway" : "Accept", accept(lesson), tone === "bad" ? "" : "primary"),
        discard(lesson, "Discard"),
        element("span", { class: "muted small" }, "If you discard it, your answers are kept.")),
      ...changes.map(([text, src]) =>
        element("figure", { class: "changes" }, element("figcaption", {}, text), element("img", { src, alt: "" }))),
      element("div", { class: "pairs" },
        element("h3", {}, "Before"), element("h3", {}, "After"),
        frames.flatMap((frame) => [stage(frame, frame.before), stage(frame, frame.after)])),
    ];
  },
};
