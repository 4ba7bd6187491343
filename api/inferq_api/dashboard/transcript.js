// Requests and answers as turns of text and pictures.

import { h } from "./dom.js";

/** A part is a text, or `{picture: URL}`. */
export function turn(role, parts) {
  const show = (part) =>
    part.picture ? h("img", { src: part.picture, alt: `Picture (${role})` }) : h("p", { dir: "auto" }, part);
  const shown = parts.filter(Boolean).map(show);
  return shown.length > 0 && h("div", { class: "turn", "data-key": role }, h("h3", {}, role), shown);
}

export function requestTurns({ messages, prompt, negative_prompt, input, query, documents }) {
  if (messages) return messages.map((said) => turn(said.role, [...parts(said.content), ...calls(said.tool_calls)]));
  if (documents) return [turn("query", [query]), turn("documents", documents.map((item) => item.text ?? item))];
  const asked = prompt ?? input;
  const prompts = typeof asked[0] === "number" ? [asked] : [asked].flat();
  return [turn(input ? "input" : "prompt", prompts.map(asText)), turn("negative prompt", [negative_prompt])];
}

export function addDelta(answers, { index = 0, content, reasoning_content, tool_calls }) {
  const answer = (answers[index] ??= { content: "", reasoning: "", calls: [] });
  answer.content += content ?? "";
  answer.reasoning += reasoning_content ?? "";
  for (const call of tool_calls ?? []) {
    if (call.id) answer.calls[call.index] = call;
    else answer.calls[call.index].function.arguments += call.function.arguments;
  }
}

export function answerTurns(answers) {
  return answers.map((answer, index) => {
    const which = index ? ` ${index + 1}` : "";
    const said = [answer.content, ...calls(answer.calls)];
    return [turn(`reasoning${which}`, [answer.reasoning]), turn(`answer${which}`, said)];
  });
}

const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));

const calls = (list) => (list ?? []).map((call) => `${call.function.name}(${asText(call.function.arguments ?? "")})`);

function parts(content) {
  if (!Array.isArray(content)) return [content];
  return content.map(({ text, image_url }) => {
    const url = image_url?.url ?? image_url;
    // A picture on another site is named and not loaded.
    return /^data:/i.test(url) ? { picture: url } : (url ?? text);
  });
}
