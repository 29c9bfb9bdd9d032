// Boxes and masks, drawn on the photo that was sent.

import { h, muted } from "./dom.js";
import { bytesOf } from "./picker.js";
import { colourOf, labelColours, ranking } from "./ranking.js";

const LONG_SIDE = 900;
const LABEL_FONT = "600 26px system-ui, sans-serif";
const LABEL_HEIGHT = 36;
const MOST_LABELS = 20;
const MASK_OPACITY = 0.55;

/** The photo on a canvas, and the canvas's pixels for each of the photo's. A browser cannot read every format. */
async function backdrop(file, label) {
  const photo = await createImageBitmap(file).catch(() => null);
  if (!photo) return {};
  const scale = LONG_SIDE / Math.max(photo.width, photo.height);
  const [width, height] = [photo.width, photo.height].map((side) => Math.ceil(side * scale));
  const canvas = h("canvas", { width, height, role: "img", "aria-label": label });
  const context = canvas.getContext("2d");
  context.drawImage(photo, 0, 0, width, height);
  return { figure: h("figure", {}, canvas), context, scale };
}

export async function boxesView(found, file) {
  const { figure, context, scale } = await backdrop(file, `The photo, with ${found.length} boxes`);
  const colour = labelColours();
  const items = found.map((each) => ({ ...each, colour: colour(each.label) }));
  if (context) drawBoxes(context, items, scale);
  return [figure, found.length ? ranking(items) : muted('Nothing was found. Try the parameters {"threshold": 0.1}.')];
}

function drawBoxes(context, items, scale) {
  Object.assign(context, { lineWidth: 5, font: LABEL_FONT });
  for (const { box, colour } of items.toReversed()) {
    context.strokeStyle = colour;
    context.strokeRect(...[box.xmin, box.ymin, box.xmax - box.xmin, box.ymax - box.ymin].map((size) => size * scale));
  }
  const placed = [];
  for (const { label, score, box, colour } of items.slice(0, MOST_LABELS)) {
    const words = `${label} ${score.toFixed(2)}`;
    const width = context.measureText(words).width + 14;
    const x = Math.max(0, Math.min(box.xmin * scale - 2.5, context.canvas.width - width));
    let y = Math.max(0, box.ymin * scale - LABEL_HEIGHT);
    // A label moves down until it covers no better one.
    const covers = (other) => x < other.x + other.width && other.x < x + width && Math.abs(y - other.y) < LABEL_HEIGHT;
    while (placed.some(covers)) y += 4;
    placed.push({ x, y, width });
    context.fillStyle = colour;
    context.fillRect(x, y, width, LABEL_HEIGHT);
    context.fillStyle = "white";
    context.fillText(words, x + 7, y + 27);
  }
}

export async function masksView(segments, file) {
  const { figure, context } = await backdrop(file, `The photo, with ${segments.length} masks`);
  const { width = LONG_SIDE, height = LONG_SIDE } = context?.canvas ?? {};
  const layer = h("canvas", { width, height }).getContext("2d", { willReadFrequently: true });
  const items = [];
  for (const [at, { label, mask }] of segments.entries()) {
    const share = await paintMask(layer, mask, colourOf(at));
    context?.drawImage(layer.canvas, 0, 0);
    items.push({ label, score: share, text: `${(100 * share).toFixed(1)}%`, colour: colourOf(at) });
  }
  return [figure, ranking(items.sort((a, b) => b.score - a.score))];
}

/** Makes the layer one colour where the mask is white, and clear elsewhere. Gives the share that it covers. */
async function paintMask(layer, base64, colour) {
  const { width, height } = layer.canvas;
  layer.drawImage(await createImageBitmap(new Blob([bytesOf(base64)])), 0, 0, width, height);
  const { data: mask } = layer.getImageData(0, 0, width, height);
  layer.fillStyle = colour;
  layer.fillRect(0, 0, width, height);
  const pixels = layer.getImageData(0, 0, width, height);
  let covered = 0;
  for (let at = 0; at < mask.length; at += 4) {
    pixels.data[at + 3] = mask[at] * MASK_OPACITY;
    covered += mask[at] / 255;
  }
  layer.putImageData(pixels, 0, 0);
  return covered / (width * height);
}
