// Keeps the panels up to date, and asks for a key when the gateway wants one.

import { get, key } from "./api.js";
import { batches } from "./batches.js";
import { showThroughput } from "./chart.js";
import { find, render } from "./dom.js";
import { showFigures, showModels } from "./fleet.js";
import { followFragment, jobs } from "./jobs.js";
import { offerModels } from "./playground.js";
import { poll } from "./poll.js";
import { badge, problem } from "./widgets.js";

const main = find("main");
const signIn = find("#sign-in");

async function update() {
  // First and alone, so that a missing key is refused once.
  const summary = await get("summary");
  showThroughput(summary);
  const [models, workers] = await Promise.all([get("models"), get("workers"), batches.update(), jobs.update()]);
  showFigures(summary, workers.data);
  showModels(summary, models.data, workers.data);
  offerModels(models.data);
  find("#sign-out").hidden = !key.get();
  if (main.hidden) {
    main.hidden = false;
    signIn.hidden = true;
    followFragment();
  }
}

function askForKey() {
  if (key.get()) find("#sign-in .error").textContent = "That key was not accepted.";
  key.forget();
  main.hidden = find("#sign-out").hidden = true;
  find("dialog").close();
  render(find("#connection"));
  signIn.hidden = false;
  signIn.elements.key.focus();
}

// Loading the page anew leaves nothing of the last key's jobs in it.
signIn.onsubmit = (event) => {
  event.preventDefault();
  key.set(signIn.elements.key.value.trim());
  location.reload();
};
find("#sign-out").onclick = () => {
  key.forget();
  location.reload();
};

poll(async () => {
  try {
    await update();
    render(find("#connection"), badge("live"));
  } catch (error) {
    if (error.status === 401) {
      askForKey();
      return false;
    }
    render(find("#connection"), problem(error.status ? error : { message: "The gateway is not answering." }));
  }
  return true;
});
