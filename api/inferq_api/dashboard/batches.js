// Batches, with their progress.

import { objectUrl, post } from "./api.js";
import { find, h } from "./dom.js";
import { count, duration, moment, number } from "./format.js";
import { showLinesOf } from "./jobs.js";
import { PagedList } from "./list.js";
import { badge, button, empty, facts, problem } from "./widgets.js";

// A browser may read the blob some time after the click.
const KEEP_DOWNLOAD_MS = 60_000;

export const batches = new PagedList(find("#batches"), { limit: 4 }, row, () =>
  empty("No batches yet. Start one with ", h("code", {}, "inferq batch FILE -o OUT"), "."),
);

function row({ id, status, created_at, progress, errors, waiting, request_counts: { total, completed, failed } }) {
  const ended = completed + failed;
  return h(
    "li",
    { "data-key": id, tabindex: -1 },
    h("code", { class: "name" }, id),
    badge(status),
    total > 0 && h("progress", { class: status, value: ended, max: total, "aria-label": "Lines ended" }),
    problem(errors?.data[0] ?? waiting),
    h(
      "div",
      { class: "actions" },
      facts(
        moment(created_at),
        `${number(ended)} of ${count(total, "line")}`,
        failed > 0 && `${number(failed)} failed`,
        progress && `${duration(progress.seconds_left)} left`,
      ),
      total > 0 && button("Jobs", `of ${id}`, () => showLinesOf(id)),
      ended > 0 && button("Download", id, () => download(id)),
      ["validating", "in_progress"].includes(status) && button("Cancel", id, () => cancel(id)),
    ),
  );
}

async function download(id) {
  const href = await objectUrl(`batches/${id}/results`);
  h("a", { href, download: `${id}.jsonl` }).click();
  setTimeout(() => URL.revokeObjectURL(href), KEEP_DOWNLOAD_MS);
}

async function cancel(id) {
  if (confirm("Cancel this batch? The answers so far are kept.")) await post(`batches/${id}/cancel`);
}
