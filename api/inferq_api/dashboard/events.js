// A job's event stream. EventSource cannot send a key, so this reads it through fetch.

import { call } from "./api.js";

const RECONNECT_MS = 1000;

/** Yields each event once, up to `done`, and resumes after a lost connection. */
export async function* jobEvents(jobId, signal) {
  const headers = {};
  while (!signal.aborted) {
    try {
      for await (const { id, event, data } of parse(await call(`jobs/${jobId}/events`, { headers, signal }))) {
        // Asking again tells a deleted job from a database that is away.
        if (event === "error") break;
        headers["Last-Event-ID"] = id;
        yield { name: event, data: JSON.parse(data) };
        if (event === "done") return;
      }
    } catch (error) {
      if (error.status < 500 && error.status !== 429) throw error;
    }
    await new Promise((resolve) => setTimeout(resolve, RECONNECT_MS));
  }
}

async function* parse(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const blocks = (unfinished + piece.value).split("\n\n");
    unfinished = blocks.pop();
    for (const block of blocks) {
      const fields = Object.fromEntries(block.split("\n").map((line) => line.split(/: (.*)/s, 2)));
      if (fields.event) yield fields;
    }
  }
}
