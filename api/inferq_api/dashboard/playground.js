// A form that submits a chat, vision or image job, and shows it live.

import { post } from "./api.js";
import { find, h, render } from "./dom.js";
import { JobView } from "./job.js";
import { act } from "./widgets.js";

const form = find("#playground form");
const fields = form.elements;
const view = new JobView(find("#playground .job"), (job) => view.show(job.id), remember);
let models = [];
let conversation = null;

export function offerModels(known) {
  models = known;
  arrange();
}

function arrange() {
  const kind = fields.kind.value;
  for (const group of form.querySelectorAll("[data-kinds]")) {
    group.hidden = group.disabled = !group.dataset.kinds.includes(kind);
  }
  fields.follow.parentElement.hidden = kind === "image" || !conversation;
  fields.picture.required = !following();
  // A model's kinds are unknown until it has loaded.
  const able = [...models.filter(({ kinds }) => kinds.includes(kind)), ...models.filter(({ kinds }) => !kinds.length)];
  const options = able.map(({ id }) => h("option", { "data-key": id, value: id }, id));
  const chosen = fields.model.value;
  render(fields.model, options.length ? options : h("option", { value: "" }, `No model takes ${kind} jobs`));
  const place = Math.max(0, able.findIndex(({ id }) => id === chosen));
  if (fields.model.selectedIndex !== place) fields.model.selectedIndex = place;
}

const following = () => fields.follow.checked && conversation;

function remember(request, job) {
  const answer = job.result?.choices?.[0].message;
  if (answer) conversation = [...request.messages, answer];
  arrange();
}

/** The options that were filled in. The rest are left to the model's defaults. */
function options(...names) {
  const given = names.map((name) => fields[name]).filter((field) => field.value);
  return Object.fromEntries(given.map(({ name, type, value }) => [name, type === "number" ? Number(value) : value]));
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

async function request(kind) {
  if (kind === "image") return { ...options("model", "prompt", "size", "steps", "seed"), response_format: "url" };
  const text = fields.prompt.value;
  const file = kind === "vision" && fields.picture.files[0];
  const picture = file && { type: "image_url", image_url: { url: await dataUrl(file) } };
  const content = picture ? [picture, { type: "text", text }] : text;
  const earlier = following() || (fields.system.value ? [{ role: "system", content: fields.system.value }] : []);
  return { ...options("model", "temperature", "max_tokens"), messages: [...earlier, { role: "user", content }] };
}

form.onchange = ({ target }) => {
  // The conversation holds the picture already.
  if (target === fields.follow && following()) fields.picture.value = "";
  arrange();
};
form.onsubmit = (event) => {
  event.preventDefault();
  act("Run", async () => {
    const kind = fields.kind.value;
    view.show((await post("jobs", { kind, request: await request(kind) })).id);
    if (kind !== "image" && following()) fields.prompt.value = fields.picture.value = "";
  });
};
form.onkeydown = (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  form.requestSubmit();
};
// A browser cannot point at a bad value that is folded away.
form.querySelector("details").addEventListener("invalid", (event) => (event.currentTarget.open = true), true);
