// A line chart of the last few minutes, in SVG.

import { fill, h, setText, svg, swatch } from "./dom.js";

const HEIGHT = 176;
const MARGIN = { left: 52, right: 6, top: 8, bottom: 22 };
const LEAST_SECONDS = 60;

// An axis is the values of its grid lines, and a function from a value to its share of the height.

export function linearAxis(values) {
  const highest = Math.max(...values);
  const power = 10 ** Math.floor(Math.log10(highest / 4));
  const step = power * [1, 2, 5, 10].find((factor) => 4 * factor * power >= highest);
  const ticks = Array.from({ length: Math.ceil(highest / step) + 1 }, (_, at) => at * step);
  return { ticks, share: (value) => value / ticks.at(-1) };
}

/** For values among which one may be a hundred times the rest. */
export function logAxis(values) {
  const low = Math.floor(Math.log10(Math.min(...values)));
  const high = Math.floor(Math.log10(Math.max(...values))) + 1;
  const decades = Array.from({ length: high - low }, (_, at) => 10 ** (low + at));
  const factors = { 1: [1, 2, 5], 2: [1, 3] }[high - low] ?? [1];
  const ticks = [...decades.flatMap((decade) => factors.map((factor) => factor * decade)), 10 ** high];
  return { ticks, share: (value) => Math.max(0, Math.log10(value) - low) / (high - low) };
}

export class Chart {
  #points = [];
  #pointer = null;

  /** Each series has a name, a colour, and a function from a point to its value, or to nothing for a gap. */
  constructor(root, { title, series, format, axis }) {
    Object.assign(this, { series, format, axis });
    this.values = series.map(() => h("b"));
    this.plot = svg("svg", { class: "chart", height: HEIGHT, role: "img", "aria-label": title });
    const entries = series.map(({ name, colour }, at) => h("span", {}, swatch(colour), `${name} `, this.values[at]));
    fill(root, h("div", { class: "title" }, h("h2", {}, title), h("div", { class: "legend" }, entries)), this.plot);
    this.plot.onpointerdown = this.plot.onpointermove = (event) => this.#point(event.clientX);
    this.plot.onpointerleave = () => this.#point(null);
    new ResizeObserver(() => this.#draw()).observe(root);
  }

  /** Each point has a `time` in seconds. */
  show(points) {
    this.#points = points;
    this.#draw();
  }

  #point(clientX) {
    this.#pointer = clientX === null ? null : clientX - this.plot.getBoundingClientRect().left;
    this.#draw();
  }

  #draw() {
    const points = this.#points;
    const [left, right, bottom] = [MARGIN.left, this.plot.clientWidth - MARGIN.right, HEIGHT - MARGIN.bottom];
    const now = points.at(-1)?.time ?? 0;
    const span = Math.max(LEAST_SECONDS, now - (points[0]?.time ?? now));
    const values = this.series.flatMap(({ value }) => points.map(value)).filter((value) => value > 0);
    const { ticks, share } = values.length ? this.axis(values) : { ticks: [0], share: () => 0 };
    const x = (time) => Math.max(left, right - ((now - time) / span) * (right - left));
    const y = (value) => bottom - share(value) * (bottom - MARGIN.top);
    const text = (x, y, anchor, words) => svg("text", { x, y, "text-anchor": anchor }, words);

    const grid = ticks.map((tick) => [
      svg("path", { class: "grid", d: `M${left} ${y(tick)}H${right}` }),
      text(left - 8, y(tick) + 4, "end", this.format(tick)),
    ]);
    const every = span < 90 ? 15 : span < 150 ? 30 : 60;
    const times = Array.from({ length: Math.floor(span / every) + 1 }, (_, at) => {
      const ago = at * every;
      const words = !ago ? "now" : every < 60 ? `−${ago} s` : `−${ago / 60} min`;
      return text(x(now - ago), HEIGHT - 4, ago ? "middle" : "end", words);
    });
    const lines = this.series.map(({ colour, value, area }) => {
      const runs = [[]];
      for (const point of points) {
        if (value(point) == null) runs.push([]);
        else runs.at(-1).push([x(point.time).toFixed(1), y(value(point)).toFixed(1)]);
      }
      const drawn = runs.filter((run) => run.length);
      const path = (kind, shapes) => svg("path", { class: `${kind} ${colour}`, d: shapes.join("") });
      return [
        area && path("area", drawn.map((run) => `M${run[0][0]} ${bottom}L${run.join("L")}V${bottom}Z`)),
        path("line", drawn.map((run) => `M${run.join("L")}`)),
        path("lone", drawn.filter((run) => run.length === 1).map((run) => `M${run[0]}h0`)),
      ];
    });

    const distance = (point) => Math.abs(x(point.time) - this.#pointer);
    const pointed = this.#pointer !== null && points.toSorted((a, b) => distance(a) - distance(b))[0];
    const chosen = pointed || points.findLast((point) => this.series.some(({ value }) => value(point) != null));
    const marks = pointed && [
      svg("path", { class: "cursor", d: `M${x(pointed.time)} ${MARGIN.top}V${bottom}` }),
      this.series.map(
        ({ colour, value }) =>
          value(pointed) != null && svg("circle", { class: colour, cx: x(pointed.time), cy: y(value(pointed)), r: 4 }),
      ),
      text(left + 6, MARGIN.top + 12, "start", new Date(pointed.time * 1000).toLocaleTimeString()),
    ];
    const hint = !values.length && text((left + right) / 2, bottom / 2, "middle", "Waiting for requests");
    fill(this.plot, grid, times, values.length > 0 && lines.reverse(), marks, hint);
    this.series.forEach(({ value }, at) => setText(this.values[at], this.format(chosen && value(chosen))));
  }
}
