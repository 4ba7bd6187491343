// Throughput, from the differences between the totals that this page has seen.

import { find, h, render } from "./dom.js";
import { duration, number } from "./format.js";

const MIN_SPAN_S = 60;
const MAX_SPAN_S = 600;
// Totals move only when a job ends, so a rate is a mean over this long.
const MEAN_S = 15;
const MEASURES = {
  tokens: { unit: "tokens/s", amount: (totals) => totals.output_tokens },
  jobs: { unit: "jobs/min", amount: (totals) => 60 * (totals.succeeded + totals.failed) },
};

const choice = find("#throughput select");
let samples = [];

export function showThroughput({ totals }) {
  find("#throughput").hidden = !totals;
  if (!totals) return;
  // The page's clock, because the gateways behind one address each have their own.
  const time = performance.now() / 1000;
  samples = [...samples.filter((sample) => sample.time > time - MAX_SPAN_S), { time, totals }];
  draw();
}

function rates(amount) {
  return samples.slice(1).map(({ time, totals }, previous) => {
    const from = samples[Math.min(previous, samples.findIndex((sample) => sample.time >= time - MEAN_S))];
    return { time, rate: Math.max(0, amount(totals) - amount(from.totals)) / Math.max(time - from.time, 1) };
  });
}

/** The top of the scale: a round number whose half is round too. */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value) * power;
}

function draw() {
  const { unit, amount } = MEASURES[choice.value];
  const points = rates(amount);
  const now = samples.at(-1).time;
  const span = Math.max(MIN_SPAN_S, now - (points[0]?.time ?? now));
  const top = ceiling(Math.max(10, ...points.map(({ rate }) => rate)));
  const line = points.map(({ time, rate }) => [100 - (100 * (now - time)) / span, 100 - (100 * rate) / top]);
  const labels = (name, ...texts) => h("div", { class: name, "aria-hidden": true }, texts.map((t) => h("span", {}, t)));
  render(
    find(".chart"),
    h("p", { class: "rate" }, h("strong", {}, points.length ? number(points.at(-1).rate) : "–"), unit),
    labels("scale", number(top), number(top / 2), "0"),
    h(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": `Recent ${unit}` },
      h("path", { class: "grid", d: "M0,0H100M0,50H100M0,100H100" }),
      line.length > 1 && [
        h("path", { class: "area", d: `M${line.join("L")}V100H${line[0][0]}Z` }),
        h("path", { class: "line", d: `M${line.join("L")}` }),
      ],
    ),
    labels("times", `${duration(span)} ago`, "now"),
  );
}

choice.onchange = draw;
