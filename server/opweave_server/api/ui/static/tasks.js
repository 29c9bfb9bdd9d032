// The forms of the text and picture tasks: their fields, the requests that they make, and how an answer is shown.

import { h } from "./dom.js";
import { bind, draft } from "./drafts.js";
import { answersView, entitiesView } from "./marks.js";
import { outputView } from "./outputs.js";
import { boxesView, masksView } from "./photo.js";
import { filePicker, serverPreview } from "./picker.js";
import { ranking } from "./ranking.js";
import { fileRequest, jsonRequest } from "./request.js";

const PASSAGES = "Interest rates rose again.\nA kitten naps on the couch.\nThe dog runs in the park.";
const lines = (text) => text.split("\n").filter((line) => line.trim());
const labelsView = ([labels]) => ranking(labels);

function vectorView(vector) {
  const data = vector.flat(Infinity);
  return outputView({ name: "embedding", datatype: "FP32", shape: [data.length], data });
}

// `fields` has each field's label and sample. `body` and `view` get the fields' texts, in that order.
const TEXT_TASKS = {
  "text-classification": {
    label: "Classify",
    fields: { Text: "A warm, funny film." },
    body: (inputs) => ({ inputs, parameters: { top_k: 5 } }),
    view: labelsView,
  },
  "pair-classification": {
    label: "Classify a pair",
    fields: { Text: "A cat sleeps on the sofa.", "Second text": "An animal rests." },
    body: (text, text_pair) => ({ inputs: { text, text_pair }, parameters: { top_k: 5 } }),
    view: labelsView,
  },
  "zero-shot": {
    label: "Your own labels",
    fields: { Text: "The match went to extra time.", "Labels, one on each line": "sport\npolitics\ncooking" },
    body: (inputs, labels) => ({ inputs, parameters: { candidate_labels: lines(labels) } }),
    hint: '{"multi_label": true}',
    view: (labels) => ranking(labels),
  },
  reranking: {
    label: "Rank",
    route: "/rerank",
    fields: { Query: "Where does the cat sleep?", "Passages, one on each line": PASSAGES },
    body: (query, texts) => ({ query, texts: lines(texts) }),
    hint: '{"raw_scores": true}',
    view: (ranked, _, texts) => ranking(ranked.map(({ index, score }) => ({ score, label: lines(texts)[index] }))),
  },
  similarity: {
    label: "Compare",
    fields: { Text: "A cat sleeps on the sofa.", "Other texts, one on each line": PASSAGES },
    body: (source_sentence, others) => ({ inputs: { source_sentence, sentences: lines(others) } }),
    view: (scores, _, others) =>
      ranking(lines(others).map((label, at) => ({ label, score: scores[at] })).sort((a, b) => b.score - a.score)),
  },
  "feature-extraction": {
    label: "Embed",
    fields: { Text: "A cat sleeps on the sofa." },
    body: (inputs) => ({ inputs }),
    hint: '{"normalize": true}',
    view: vectorView,
  },
  "token-classification": {
    label: "Find entities",
    fields: { Text: "The Eiffel Tower is in Paris, where UNESCO has its seat." },
    body: (inputs) => ({ inputs, parameters: { aggregation_strategy: "simple" } }),
    hint: '{"aggregation_strategy": "first"}',
    view: entitiesView,
  },
  "question-answering": {
    label: "Ask",
    fields: { Question: "Where does the cat sleep?", Context: "The dog runs in the park. The cat sleeps on the sofa." },
    body: (question, context) => ({ inputs: { question, context } }),
    hint: '{"top_k": 3}',
    view: (answers, _, context) => answersView(answers, context),
  },
};

const PICTURE_TASKS = {
  "image-classification": { label: "Classify", hint: '{"top_k": 10}', view: (labels) => ranking(labels) },
  "object-detection": { label: "Detect", hint: '{"threshold": 0.3}', view: boxesView },
  "image-segmentation": { label: "Segment", view: masksView },
  "image-feature-extraction": { label: "Embed", view: vectorView },
};

/** By label, the kinds of input of a version's task. form.js says what a kind is. */
export function taskKinds(name, version) {
  const path = `models/${encodeURIComponent(name)}`;
  const entry = (use) =>
    use in TEXT_TASKS
      ? [TEXT_TASKS[use].label, textKind(name, path, TEXT_TASKS[use])]
      : [PICTURE_TASKS[use].label, pictureKind(name, version, path, PICTURE_TASKS[use])];
  return Object.fromEntries(version.uses.map(entry));
}

const textKind = (name, path, { fields, route = "", body, hint, view }) => (onChange) => {
  const areas = Object.entries(fields).map(([label, sample]) => {
    const area = h("textarea", { class: "prose", rows: sample.length > 50 ? 4 : 2, "aria-label": label });
    return bind(area, draft(name, "texts"), label, sample, onChange);
  });
  const build = (typed) => {
    const [texts, given] = [areas.map((area) => area.value), JSON.parse(typed || "{}")];
    const own = body(...texts);
    // The route for reranking has its options beside the texts.
    const whole = route ? { ...own, ...given } : { ...own, parameters: { ...own.parameters, ...given } };
    return { ...jsonRequest(path + route, JSON.stringify(whole)), view: (answer) => view(answer, ...texts) };
  };
  return { elements: areas.map((area) => h("label", { class: "field" }, area.ariaLabel, area)), hint, build };
};

const pictureKind = (name, version, path, { hint, view }) => (onChange) => {
  const options = { sample: version.picture, preview: serverPreview(name, version.version, ""), onChange };
  const picker = filePicker("Picture", draft(name, "picture"), options);
  const build = (typed) => {
    const [{ file }, query] = [picker.read(), `${new URLSearchParams(JSON.parse(typed || "{}"))}`];
    return { ...fileRequest(query ? `${path}?${query}` : path, file), view: (answer) => view(answer, file) };
  };
  return { elements: [picker.element], hint, build };
};
