// Entities and answers, marked in the text that was sent.

import { h, muted } from "./dom.js";
import { labelColours, ranking } from "./ranking.js";

/** Each span has a start, an end, a colour, and perhaps a tag. One that overlaps an earlier one is left out. */
function marked(text, spans) {
  // The server counts characters, where a string's own indices count UTF-16 units.
  const characters = [...text];
  const piece = (start, end) => characters.slice(start, end).join("");
  const parts = [];
  let at = 0;
  for (const { start, end, colour, tag } of spans.toSorted((a, b) => a.start - b.start)) {
    if (start < at || end <= start) continue;
    const mark = h("mark", { "data-tag": tag }, piece(start, end));
    mark.style.setProperty("--mark", colour);
    parts.push(piece(at, start), mark);
    at = end;
  }
  return h("p", { class: "marked" }, parts, piece(at));
}

export function entitiesView(entities, text) {
  const colour = labelColours();
  const spans = entities.map((entity) => {
    const tag = entity.entity_group ?? entity.entity;
    return { ...entity, tag, colour: colour(tag), label: `${entity.word} (${tag})` };
  });
  return [marked(text, spans), spans.length ? ranking(spans) : muted("No entity was found.")];
}

/** Only the best answer is marked, since the others tend to overlap it. */
export function answersView(found, context) {
  const colour = labelColours()("answer");
  const answers = [found].flat().map((each) => ({ ...each, colour, label: each.answer || "No answer" }));
  return [marked(context, answers.slice(0, 1)), ranking(answers)];
}
