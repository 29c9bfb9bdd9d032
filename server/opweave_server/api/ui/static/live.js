// The figures and charts of one model, or of all.

import { Chart, linearAxis, logAxis } from "./chart.js";
import { byId, duration, fill, h, muted, number, setText, shares, sum } from "./dom.js";

const STAGES = { decode: "teal", queue: "amber", compute: "indigo", encode: "pink" };
const IDLE = { successes: 0, failures: 0, batches: 0, rows: 0, queued: 0 };

/** The points of one model, or with null of all. A point leaves out the models that did nothing. */
export const pointsOf = (history, name) =>
  history.map(({ time, seconds, all, models }) => ({
    time,
    seconds,
    ...(name === null ? all : (models.get(name) ?? IDLE)),
  }));

export function digest(points) {
  const total = (field, count) => sum(points.slice(-count).map((point) => point[field]));
  const timed = points.slice(-60).filter((point) => point.stages);
  const successes = total("successes", 60);
  const mean = (stage) => sum(timed.map((point) => point.stages[stage] * point.successes)) / successes;
  return {
    rate: points.length ? total("successes", 5) / total("seconds", 5) : 0,
    quantiles: timed.at(-1)?.quantiles ?? [],
    failures: total("failures", 60),
    batch: total("batches", 60) ? total("rows", 60) / total("batches", 60) : null,
    queued: points.at(-1)?.queued ?? 0,
    stages: successes ? Object.keys(STAGES).map((_, stage) => mean(stage)) : [],
  };
}

const figures = [
  ["Requests/s", "Successes, over the last five seconds", (d) => number(d.rate)],
  ["Median", "In the latest second that had requests", (d) => duration(d.quantiles[0])],
  ["p99", "In the latest second that had requests", (d) => duration(d.quantiles[2])],
  ["Failed, 1 min", "Requests that got an error in the last minute", (d) => number(d.failures), (d) => d.failures > 0],
  ["Mean batch", "Rows in each run, over the last minute", (d) => number(d.batch)],
  ["Queued", "Requests that wait for a worker now", (d) => number(d.queued)],
].map(([name, title, text, isBad]) => {
  const value = h("dd");
  byId("figures").append(h("div", { class: "card", title }, h("dt", {}, name), value));
  return { value, text, isBad };
});

const charts = [
  new Chart(byId("throughput"), {
    title: "Requests per second",
    format: number,
    axis: linearAxis,
    series: [
      { name: "answered", colour: "indigo", value: (point) => point.successes / point.seconds, area: true },
      { name: "failed", colour: "red", value: (point) => point.failures / point.seconds || null },
    ],
  }),
  new Chart(byId("latency"), {
    title: "Latency",
    format: duration,
    axis: logAxis,
    series: Object.entries({ p50: "teal", p95: "amber", p99: "pink" }).map(([name, colour], at) => ({
      name,
      colour,
      value: (point) => point.quantiles?.[at],
    })),
  }),
];

export function showLive(points) {
  const digested = digest(points);
  for (const { value, text, isBad } of figures) {
    setText(value, text(digested));
    value.classList.toggle("red", isBad?.(digested) ?? false);
  }
  for (const chart of charts) chart.show(points);
  const parts = Object.entries(STAGES).map(([name, colour], at) => {
    const value = digested.stages[at];
    return { name, colour, value, text: duration(value) };
  });
  const title = h("div", { class: "title" }, h("h2", {}, "Where the time goes"), muted("mean, last minute"));
  fill(byId("stages"), title, shares(parts));
}
