// The figures and charts of one model, or of all.

import { Chart, linearAxis, logAxis } from "./chart.js";
import { byId, duration, fill, h, muted, number, setText, shares } from "./dom.js";

const STAGES = { decode: "teal", queue: "amber", compute: "indigo", encode: "pink" };
const LEAST_POINTS = 61;

const figures = [
  ["Requests/s", "Successes, over the last five seconds", (d) => number(d.rate)],
  ["Median, 1 min", "Of the successes in the last minute", (d) => duration(d.quantiles?.[0])],
  ["p99, 1 min", "Of the successes in the last minute", (d) => duration(d.quantiles?.[2])],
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
      { name: "answered", colour: "indigo", value: (point) => point.successes, area: true },
      { name: "failed", colour: "red", value: (point) => point.failures || null },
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

export function showLive({ model, minute, queued, points }, name) {
  const now = { ...(model?.minute ?? minute), queued };
  const firstBusy = points.findIndex((point) => point.successes || point.failures);
  const isEmpty = name !== null && (!model || (!model.versions.length && firstBusy < 0 && !now.failures));
  byId("figures").hidden = byId("charts").hidden = isEmpty;
  for (const { value, text, isBad } of figures) {
    setText(value, text(now));
    value.classList.toggle("red", isBad?.(now) ?? false);
  }
  const shown = points.slice(-Math.max(LEAST_POINTS, firstBusy < 0 ? 0 : points.length - firstBusy + 1));
  for (const chart of charts) chart.show(shown);
  const parts = Object.entries(STAGES).map(([name, colour], at) => {
    const value = now.stages?.[at];
    return { name, colour, value, text: duration(value) };
  });
  const title = h("div", { class: "title" }, h("h2", {}, "Where the time goes"), muted("mean, last minute"));
  fill(byId("stages"), title, shares(parts));
}
