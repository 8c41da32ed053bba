// Asks the server for its state, again and again, and shows it.

import { changes, get } from "./api.js";
import { updateCamera } from "./camera.js";
import { $, plural, write } from "./dom.js";
import { updateEditor } from "./editor.js";
import { updateLesson } from "./lesson.js";
import { updateSidebar } from "./sidebar.js";
import { updateTicking } from "./ticking.js";

const POLL = 500; // milliseconds

function status(tone, text, trouble) {
  $("source").className = `pill ${tone}`;
  write($("source"), text);
  $("trouble").hidden = !trouble;
  write($("trouble"), trouble ?? "");
}

function updateHeader({ model, source, trouble }) {
  const [tone, text] = {
    waiting: ["fair", "waiting for frames"],
    running: ["good", "running"],
    ended: ["", `all ${plural(source.frames, "frame")} seen`],
    failed: ["bad", "no frames come"],
  }[source.status];
  write($("model"), model.name);
  status(tone, `${source.name}: ${text}`, source.error ?? trouble);
}

let wake = () => {};
let outdated = false;
changes.addEventListener("change", () => {
  outdated = true;
  wake();
});

for (;;) {
  outdated = false;
  try {
    const state = await get("state");
    for (const update of [updateHeader, updateEditor, updateSidebar, updateLesson]) update(state);
    await Promise.all([updateCamera(state), updateTicking(state)]);
  } catch (error) {
    status("bad", "Not connected", `${error.message} Your answers so far are saved. Trying again…`);
  }
  if (!outdated) await new Promise((resolve) => setTimeout((wake = resolve), POLL));
}
