// The headline figures, and each model with its queue and workers.

import { post } from "./api.js";
import { find, h, render } from "./dom.js";
import { bytes, count, duration, number } from "./format.js";
import { badge, button, empty, facts, problem } from "./widgets.js";

const sum = (items, name) => items.reduce((total, item) => total + (item[name] ?? 0), 0);

export function showFigures({ admin, queues, totals }, workers) {
  const figure = (label, value) => h("div", { class: "card" }, h("dt", {}, label), h("dd", {}, value));
  const vram = sum(workers, "vram_bytes");
  render(
    find("#figures"),
    figure(admin ? "Queued" : "Your queued jobs", number(sum(Object.values(queues), "queued"))),
    figure(admin ? "Running" : "Your running jobs", number(sum(Object.values(queues), "running"))),
    totals && [figure("Succeeded", number(totals.succeeded)), figure("Failed", number(totals.failed))],
    figure("Workers", workers.length),
    figure("Memory", bytes(sum(workers, "memory_bytes"))),
    vram > 0 && figure("GPU memory", bytes(vram)),
  );
}

export function showModels({ admin, queues }, models, workers) {
  const queueOf = new Map(Object.entries(queues));
  // Jobs can outlive their model.
  const gone = [...queueOf.keys()].filter((id) => !models.some((model) => model.id === id));
  const rows = [...models, ...gone.map((id) => ({ id, state: "missing" }))].map((model) =>
    modelRow(model, queueOf.get(model.id), workers.filter((worker) => worker.model === model.id), admin),
  );
  render(find("#models .rows"), rows.length ? rows : empty("No worker has announced a model."));
}

function modelRow({ id, state, error }, queue, workers, admin) {
  const order = (label) => button(label, id, () => post(`models/${encodeURIComponent(id)}/${label.toLowerCase()}`));
  return h(
    "li",
    { "data-key": id, tabindex: -1 },
    h("strong", { class: "name", title: id }, id),
    badge(state),
    h(
      "div",
      { class: "actions" },
      facts(
        `${number(queue?.queued ?? 0)} queued`,
        `${number(queue?.running ?? 0)} running`,
        queue?.oldest_queued_s && `oldest ${duration(queue.oldest_queued_s)}`,
      ),
      admin && state !== "missing" && order(["ready", "loading"].includes(state) ? "Unload" : "Load"),
    ),
    problem(queue?.waiting ?? error),
    workers.map(workerLine),
  );
}

function workerLine(worker) {
  return h(
    "div",
    { class: "worker", "data-key": worker.id, title: `${worker.host}, pid ${worker.pid}` },
    facts(
      worker.host,
      worker.state !== "ready" && worker.state,
      worker.device,
      worker.threads && count(worker.threads, "thread"),
      count(worker.jobs ?? 0, "job"),
      worker.memory_bytes && bytes(worker.memory_bytes),
      worker.vram_bytes && `${bytes(worker.vram_bytes)} on the GPU`,
    ),
  );
}
