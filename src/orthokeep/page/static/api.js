// The server's routes.

import { toast } from "./dom.js";

export const changes = new EventTarget();

// By this the device tells one operator's answers from another's. It outlasts a reload.
export const me = (sessionStorage.me ??= crypto.getRandomValues(new Uint32Array(3)).join("-"));

async function call(route, options) {
  let response;
  try {
    response = await fetch(`api/${route}`, options);
  } catch {
    throw new Error("The device cannot be reached.");
  }
  const content = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(content.error ?? `The device failed (${response.status}).`);
  return content;
}

export const get = (route) => call(route);

// A POST that changes nothing.
export const ask = (route, content) => call(route, {
  method: "POST",
  headers: { "Content-Type": "application/json" },
  body: JSON.stringify({ ...content, by: me }),
});

export const post = (route, content) =>
  ask(route, content).finally(() => changes.dispatchEvent(new Event("change")));

// For a button's handler: what goes wrong is shown, and the button waits for the result.
export const attempt = (work) => async (event) => {
  const control = event?.currentTarget;
  if (control?.ariaBusy) return;
  if (control) control.ariaBusy = "true";
  try {
    await work();
  } catch (error) {
    toast(error.message);
  } finally {
    if (control) control.ariaBusy = null;
  }
};
