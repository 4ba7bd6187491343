// The list of jobs, and the drawer that shows the one named in the URL's fragment.

import { find, h, render } from "./dom.js";
import { moment, number } from "./format.js";
import { JobView } from "./job.js";
import { PagedList } from "./list.js";
import { badge, button, empty, facts } from "./widgets.js";

const panel = find("#jobs");
const drawer = find("dialog");
const view = new JobView(find("dialog .job"), (job) => location.replace(`#${job.id}`));

export const jobs = new PagedList(panel, { limit: 15, brief: true }, row, () => empty("No jobs to show."));

function row(job) {
  const speed = job.tokens_per_second && `${number(job.tokens_per_second)} tokens/s`;
  const model = job.model.split("/").at(-1);
  return h(
    "li",
    { "data-key": job.id },
    h("a", { class: "name", href: `#${job.id}` }, job.preview.trim() || job.id),
    badge(job.status),
    facts(moment(job.created_at), job.kind, model, job.custom_id, speed, job.error?.code),
  );
}

export function showLinesOf(batchId) {
  jobs.filter({ batch_id: batchId });
  panel.focus();
  render(find(".batch-filter"), batchId && button("Show all", "jobs", () => showLinesOf(null)));
  find("#jobs-title").textContent = batchId ? "Jobs of one batch" : "Jobs";
}

export function followFragment() {
  const jobId = location.hash.match(/^#(job_\w+)$/)?.[1];
  if (!jobId) return drawer.close();
  find("dialog header code").textContent = jobId;
  view.show(jobId);
  if (!drawer.open) drawer.showModal();
}

find("#jobs select").onchange = ({ target }) => jobs.filter({ status: target.value });
find("dialog header button").onclick = () => drawer.close();
drawer.onclose = () => {
  if (drawer.open) return;
  view.stop();
  if (location.hash.startsWith("#job_")) history.replaceState(null, "", location.pathname);
};
addEventListener("hashchange", followFragment);
