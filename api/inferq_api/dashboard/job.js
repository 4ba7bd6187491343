// One job, live: its request, its answer as it streams, and cancel or retry.

import { get, objectUrl, post } from "./api.js";
import { h, render } from "./dom.js";
import { jobEvents } from "./events.js";
import { count, duration, number } from "./format.js";
import { addDelta, answerTurns, requestTurns, turn } from "./transcript.js";
import { badge, button, facts, problem } from "./widgets.js";

export class JobView {
  #following;

  constructor(element, onRetried, onEnded) {
    Object.assign(this, { element, onRetried, onEnded });
    element.tabIndex = -1;
  }

  stop() {
    this.#following?.abort();
  }

  async show(jobId) {
    this.stop();
    const { signal } = (this.#following = new AbortController());
    const state = { answers: [], pictures: [] };
    let frame;
    const draw = () => {
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(() => signal.aborted || render(this.element, this.#parts(state)));
    };
    render(this.element);
    try {
      state.job = await get(`jobs/${jobId}`);
      // A batch line that was refused has no request, but its error is worth showing.
      state.request = await get(`jobs/${jobId}/request`).catch((error) => {
        if (error.status !== 404) throw error;
      });
      draw();
      for await (const event of jobEvents(jobId, signal)) {
        record(state, event);
        draw();
      }
      if (signal.aborted) return;
      this.onEnded?.(state.request, state.job);
      if (state.job.kind === "image" && state.job.result) state.pictures = await pictures(state.job, signal);
    } catch (error) {
      state.error = error;
    }
    draw();
  }

  #parts({ job, request, answers, pictures, progress, error }) {
    if (!job) return problem(error);
    const action = job.finished_at
      ? request && button("Retry", "job", async () => this.onRetried(await post(`jobs/${job.id}/retry`)))
      : button("Cancel", "job", () => post(`jobs/${job.id}/cancel`));
    const steps = !job.finished_at && progress;
    return [
      h("div", { class: "actions" }, h("span", { role: "status" }, badge(job.status)), action),
      h("div", { class: "transcript" }, request && requestTurns(request)),
      h("div", { class: "transcript answer" }, answerTurns(answers), pictures.length > 0 && turn("image", pictures)),
      steps && h("progress", { value: steps.step, max: steps.steps, "aria-label": `Image ${steps.image + 1}` }),
      problem(error ?? job.error),
      factsOf(job),
    ];
  }
}

function record(state, { name, data }) {
  if (name === "status" && !state.job.finished_at) state.job.status = data.status;
  if (name === "delta") addDelta(state.answers, data);
  if (name === "progress") state.progress = data;
  if (name === "restart") Object.assign(state, { answers: [], progress: null });
  if (name === "done") state.job = data;
}

/** A stored image needs the key, so it is fetched, and by a relative path: its `url` lacks a proxy's prefix. */
function pictures(job, signal) {
  const picture = async (image, index) => {
    if (image.b64_json) return { picture: `data:image/png;base64,${image.b64_json}` };
    const url = await objectUrl(`jobs/${job.id}/images/${index}.png`);
    if (signal.aborted) URL.revokeObjectURL(url);
    signal.addEventListener("abort", () => URL.revokeObjectURL(url));
    return { picture: url };
  };
  return Promise.all(job.result.data.map(picture));
}

function factsOf(job) {
  const usage = job.result?.usage;
  return facts(
    job.model,
    job.status === "queued" && job.position && `place ${number(job.position)} when opened`,
    usage && `${count(usage.prompt_tokens, "token")} in, ${number(usage.completion_tokens ?? 0)} out`,
    job.kind === "embedding" && job.result && count(job.result.data.length, "vector"),
    job.tokens_per_second && `${number(job.tokens_per_second)} tokens/s`,
    job.finished_at && job.started_at && `ran ${duration(job.finished_at - job.started_at)}`,
    job.attempts > 1 && count(job.attempts, "attempt"),
    job.cached && "reused answer",
    job.result?.choices?.some((choice) => choice.finish_reason === "length") && "cut off at the token limit",
  );
}
