// A picture as a tensor, for a model that takes pixels and not files.

import { h } from "./dom.js";

const LONGEST_FREE_SIDE = 512;
const IMAGENET = { mean: [0.485, 0.456, 0.406], deviation: [0.229, 0.224, 0.225] };
const FRAMES = { rgb: [0, 1, 2], rgb_planar: [0, 1, 2], gray: [0], bgr: [2, 1, 0], bgra: [2, 1, 0, 3] };

/** From a level of 0 to 255, and its channel. */
const SCALES = {
  "0 to 1": (level) => level / 255,
  "−1 to 1": (level) => level / 127.5 - 1,
  "0 to 255": (level) => level,
  "−128 to 127": (level) => level - 128,
  "ImageNet mean and deviation": (level, at) => (level / 255 - IMAGENET.mean[at]) / IMAGENET.deviation[at],
};

export function scalesFor(datatype) {
  const names = Object.keys(SCALES).filter((name) => name !== "−128 to 127");
  return { UINT8: ["0 to 255"], INT8: ["−128 to 127"] }[datatype] ?? (datatype.includes("F") ? names : []);
}

/** Which axes of an input are its height and width, and which channels it has. Null if it is not like a picture. */
export function pictureLayout({ shape, datatype }, { max_batch_size, image_format }) {
  const isFrame = image_format && datatype === "UINT8";
  if (!scalesFor(datatype).length || (isFrame && !FRAMES[image_format])) return null;
  const rank = shape.length;
  const layouts = [
    { height: rank - 3, width: rank - 2, count: shape[rank - 1], planar: false },
    { height: rank - 2, width: rank - 1, count: shape[rank - 3], planar: true },
    // Without a channel axis, only a square or a free size suggests a picture.
    shape[rank - 1] === shape[rank - 2] && { height: rank - 2, width: rank - 1, count: 1, planar: true, bare: true },
  ];
  const fits = ({ height, width, count, planar, bare }) => {
    const first = planar && !bare ? height - 1 : height;
    const sidesFit = [shape[height], shape[width]].every((size) => size === -1 || size > 4);
    const restIsOne = shape.slice(0, first).every((size) => Math.abs(size) === 1);
    const counts = isFrame ? [FRAMES[image_format].length] : [1, 3];
    return first >= (max_batch_size ? 1 : 0) && sidesFit && restIsOne && counts.includes(count);
  };
  const layout = layouts.filter(Boolean).find(fits);
  return layout ? { ...layout, channels: isFrame ? FRAMES[image_format] : [0, 1, 2].slice(0, layout.count) } : null;
}

/** The picture as the input gets it: stretched to its size, over white, and grey if it has one channel. */
export async function drawPicture(file, { height, width, channels }, shape) {
  const picture = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not a picture that this browser can read`);
  });
  const shrink = Math.min(1, LONGEST_FREE_SIDE / Math.max(picture.width, picture.height));
  const size = (axis, own) => (shape[axis] > 0 ? shape[axis] : Math.ceil(own * shrink));
  const canvas = h("canvas", { width: size(width, picture.width), height: size(height, picture.height) });
  const context = canvas.getContext("2d", { willReadFrequently: true });
  context.fillStyle = "white";
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(picture, 0, 0, canvas.width, canvas.height);
  if (channels.length === 1) makeGrey(context);
  return canvas;
}

function makeGrey(context) {
  const pixels = context.getImageData(0, 0, context.canvas.width, context.canvas.height);
  const { data } = pixels;
  for (let at = 0; at < data.length; at += 4) {
    data.fill(Math.round(0.299 * data[at] + 0.587 * data[at + 1] + 0.114 * data[at + 2]), at, at + 3);
  }
  context.putImageData(pixels, 0, 0);
}

export function pictureTensor(canvas, layout, portShape, scale) {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const { channels, planar } = layout;
  const pixels = canvas.width * canvas.height;
  const values = new Array(pixels * channels.length);
  channels.forEach((channel, place) => {
    for (let pixel = 0; pixel < pixels; pixel++) {
      const level = data[4 * pixel + channel];
      const at = planar ? place * pixels + pixel : pixel * channels.length + place;
      values[at] = Math.round(SCALES[scale](level, channel) * 1e5) / 1e5;
    }
  });
  const shape = portShape.map(Math.abs).with(layout.height, canvas.height).with(layout.width, canvas.width);
  return { shape, values };
}
