"use strict";
const SIDE = 640; // of a canvas, in pixels
const data = JSON.parse(document.getElementById("data").textContent);
const { shape, spacing, cursor } = data;
const [overlay, zoom, next, readout, region] = ["overlay", "zoom", "next", "readout", "region"].map((id) => document.getElementById(id));
const canvases = document.querySelectorAll("canvas");
const sliders = document.querySelectorAll("[data-axis]");
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const offset = ([z, y, x]) => (z * shape[1] + y) * shape[2] + x;
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const volumes = {};
let bits = -1; // of a label, those that are drawn: all, or one region's

// For each view: its grey levels, its labels, and the colour of a marked voxel.
const VIEWS = {
  verdicts: { grey: "clean", labels: "labels", mark: (i) => data.marks[volumes.verdicts[i]].paint },
  clean: { grey: "clean", labels: "labels" },
  witness: { grey: "witness", labels: "witnessLabels", mark: (i) => (volumes.labels[i] ^ volumes.witnessLabels[i]) & bits && "flip" },
  change: { grey: "change" },
};

async function unpack(text) {
  const binary = atob(text), bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

// From a plane's (column, row) to canvas pixels: true to the spacing, and zoomed about the cursor.
function transformOf(plane) {
  const longest = Math.max(...[plane.row, plane.column].map((axis) => shape[axis] * spacing[axis]));
  const along = (axis, flip) => {
    const scale = ((flip ? -1 : 1) * zoom.value * SIDE * spacing[axis]) / longest;
    const centre = shape[axis] / 2 + (cursor[axis] + 0.5 - shape[axis] / 2) * (1 - 1 / zoom.value);
    return [scale, SIDE / 2 - scale * centre];
  };
  const [width, left] = along(plane.column, plane.flipColumn), [height, top] = along(plane.row, plane.flipRow);
  return new DOMMatrix([width, 0, 0, height, left, top]);
}

function paths(plane, view) {
  const [rows, columns] = [shape[plane.row], shape[plane.column]], strides = [shape[1] * shape[2], shape[2], 1];
  const grey = volumes[view.grey], labels = volumes[view.labels], pixels = new ImageData(columns, rows);
  const found = { organ: new Path2D(), flip: new Path2D(), rare: new Path2D(), unknown: new Path2D(), outline: new Path2D() };
  for (let row = 0; row < rows; row++) {
    for (let column = 0; column < columns; column++) {
      const i = cursor[plane.normal] * strides[plane.normal] + row * strides[plane.row] + column * strides[plane.column];
      pixels.data.set([grey[i], grey[i], grey[i], 255], 4 * (row * columns + column));
      if (!labels) continue;
      found[view.mark?.(i) || (labels[i] & bits && "organ")]?.rect(column, row, 1, 1);
      if (row && (labels[i] ^ labels[i - strides[plane.row]]) & bits) found.outline.rect(column, row, 1, 0);
      if (column && (labels[i] ^ labels[i - strides[plane.column]]) & bits) found.outline.rect(column, row, 0, 1);
    }
  }
  return { pixels, ...found };
}

function draw(canvas) {
  const plane = data.planes[canvas.dataset.plane], transform = transformOf(plane);
  const { pixels, organ, unknown, rare, flip, outline } = paths(plane, VIEWS[canvas.dataset.view]);
  const slice = new OffscreenCanvas(pixels.width, pixels.height);
  slice.getContext("2d").putImageData(pixels, 0, 0);
  canvas.width = canvas.height = SIDE;
  const pen = canvas.getContext("2d");
  pen.imageSmoothingEnabled = false;
  pen.setTransform(transform);
  pen.drawImage(slice, 0, 0);
  if (!overlay.checked) return;
  Object.assign(pen, { fillStyle: colour("organ"), globalAlpha: 0.3 }).fill(organ);
  Object.assign(pen, { fillStyle: colour("unknown"), globalAlpha: 0.7 }).fill(unknown);
  Object.assign(pen, { strokeStyle: colour("organ"), lineWidth: 2 / Math.abs(transform.a), globalAlpha: 1 }).stroke(outline);
  Object.assign(pen, { fillStyle: colour("rare") }).fill(rare);
  Object.assign(pen, { fillStyle: colour("flip") }).fill(flip);
  pen.resetTransform();
  if (canvas.dataset.view === "verdicts") annotate(pen, plane, transform);
}

function annotate(pen, plane, transform) {
  const { x, y } = transform.transformPoint({ x: cursor[plane.column] + 0.5, y: cursor[plane.row] + 0.5 });
  const cross = new Path2D(`M0 ${y}H${x - 24}M${x + 24} ${y}H${SIDE}M${x} 0V${y - 24}M${x} ${y + 24}V${SIDE}`);
  Object.assign(pen, { strokeStyle: "#8ecbff99", lineWidth: 1.5 }).stroke(cross);
  Object.assign(pen, { fillStyle: "white", font: "26px sans-serif" });
  pen.fillText(plane.edges[0] ?? "", SIDE / 2 - 8, 30);
  pen.fillText(plane.edges[1] ?? "", 10, SIDE / 2 + 8);
}

function nameOf(label) {
  if (!data.regions) return `label ${label}`;
  const inside = [...Array(data.regions).keys()].filter((bit) => (label >> bit) & 1);
  return inside.length ? `region${inside.length > 1 ? "s" : ""} ${inside.join(" + ")}` : "no region";
}

function refresh() {
  if (region) bits = Number(region.value);
  canvases.forEach(draw);
  for (const slider of sliders) slider.value = cursor[slider.dataset.axis];
  const i = offset(cursor), place = cursor.map((at, axis) => at * data.stride[axis]).join(", ");
  readout.textContent = `Voxel (z, y, x) = (${place}): ${nameOf(volumes.labels[i])}, ${data.marks[volumes.verdicts[i]].name}`;
}

function pick(event) {
  const canvas = event.target, plane = data.planes[canvas.dataset.plane], scale = SIDE / canvas.clientWidth;
  const { x, y } = transformOf(plane).inverse().transformPoint({ x: event.offsetX * scale, y: event.offsetY * scale });
  cursor[plane.column] = clamp(Math.floor(x), 0, shape[plane.column] - 1);
  cursor[plane.row] = clamp(Math.floor(y), 0, shape[plane.row] - 1);
  refresh();
}

function goToNextFlip() {
  const area = shape[1] * shape[2], start = ((cursor[0] + 1) % shape[0]) * area;
  const later = volumes.verdicts.subarray(start).findIndex(isFlip);
  const i = later < 0 ? volumes.verdicts.findIndex(isFlip) : start + later;
  cursor.splice(0, 3, Math.floor(i / area), Math.floor((i % area) / shape[2]), i % shape[2]);
  refresh();
}

const isFlip = (mark) => ["flip", "rare"].includes(data.marks[mark].paint);

Promise.all(Object.entries(data.volumes).map(async ([name, text]) => (volumes[name] = await unpack(text)))).then(() => {
  for (const canvas of canvases) canvas.onclick = pick;
  for (const slider of sliders) {
    slider.oninput = () => {
      cursor[slider.dataset.axis] = Number(slider.value);
      refresh();
    };
  }
  overlay.onchange = zoom.oninput = refresh;
  if (region) region.onchange = refresh;
  next.onclick = goToNextFlip;
  next.disabled = !volumes.verdicts.some(isFlip);
  refresh();
});
