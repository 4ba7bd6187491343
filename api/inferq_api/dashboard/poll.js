// Runs one refresh at a time, and none while the tab is hidden.

const INTERVAL_MS = 2000;

let task, timer, running, again;

/** `work` resolves to false to pause polling until the next `refresh`. */
export function poll(work) {
  task = work;
  document.addEventListener("visibilitychange", refresh);
  refresh();
}

export async function refresh() {
  clearTimeout(timer);
  again = running;
  if (running || document.hidden) return;
  running = true;
  const goOn = await task();
  running = false;
  if (again) refresh();
  else if (goOn) timer = setTimeout(refresh, INTERVAL_MS);
}
