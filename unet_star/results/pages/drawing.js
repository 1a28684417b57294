const SIDE = 640; // of a canvas, in pixels
const CLASS_COLOURS = 4;
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

// From a plane's (column, row) to canvas pixels: true to the spacing, and zoomed about the cursor.
function transformOf(plane) {
  const { shape, spacing } = data, zoom = controls.zoom.value;
  const longest = Math.max(...[plane.row, plane.column].map((axis) => shape[axis] * spacing[axis]));
  const along = (axis, flip) => {
    const scale = ((flip ? -1 : 1) * zoom * SIDE * spacing[axis]) / longest;
    const centre = shape[axis] / 2 + (blockOf(cursor)[axis] + 0.5 - shape[axis] / 2) * (1 - 1 / zoom);
    return [scale, SIDE / 2 - scale * centre];
  };
  const [width, left] = along(plane.column, plane.flipColumn), [height, top] = along(plane.row, plane.flipRow);
  return new DOMMatrix([width, 0, 0, height, left, top]);
}

// A label as it is drawn: 0 unless it is of the class or region that is shown.
function visible(label) {
  const chosen = Number(controls.part?.value ?? 0);
  return !chosen ? label : data.regions ? label & chosen : label === chosen ? label : 0;
}

function organOf(label) {
  const place = data.regions ? 0 : data.parts.findIndex((part) => part.value === label);
  return `organ${Math.max(place, 0) % CLASS_COLOURS}`;
}

// A view has `grey` levels, and may have `labels` and the `paint` of a marked voxel. Its slice starts at `start`.
function paths(plane, { grey, labels, paint, start }) {
  const { shape } = data, [rows, columns] = [shape[plane.row], shape[plane.column]];
  const strides = [shape[1] * shape[2], shape[2], 1], pixels = new ImageData(columns, rows), fills = {}, outlines = {};
  const add = (group, name, ...box) => (group[name] ??= new Path2D()).rect(...box);
  for (let row = 0; row < rows; row++) {
    for (let column = 0; column < columns; column++) {
      const i = start * strides[plane.normal] + row * strides[plane.row] + column * strides[plane.column];
      pixels.data.set([grey[i], grey[i], grey[i], 255], 4 * (row * columns + column));
      if (!labels) continue;
      const label = visible(labels[i]), name = paint?.(i) || (label && organOf(label));
      if (name) add(fills, name, column, row, 1, 1);
      const above = row ? visible(labels[i - strides[plane.row]]) : label;
      const beside = column ? visible(labels[i - strides[plane.column]]) : label;
      if (above !== label) add(outlines, organOf(Math.max(above, label)), column, row, 1, 0);
      if (beside !== label) add(outlines, organOf(Math.max(beside, label)), column, row, 0, 1);
    }
  }
  return { pixels, fills, outlines };
}

function draw(canvas, view) {
  canvas.width = canvas.height = SIDE;
  if (!view) return;
  const plane = data.planes[canvas.dataset.plane], transform = transformOf(plane);
  const { pixels, fills, outlines } = paths(plane, { start: blockOf(cursor)[plane.normal], ...view });
  const slice = new OffscreenCanvas(pixels.width, pixels.height), pen = canvas.getContext("2d");
  slice.getContext("2d").putImageData(pixels, 0, 0);
  pen.imageSmoothingEnabled = false;
  pen.setTransform(transform);
  pen.drawImage(slice, 0, 0);
  if (!controls.overlay.checked) return;
  const opacityOf = (name) => (name.startsWith("organ") ? 0.3 : ["unknown", "unasked"].includes(name) ? 0.7 : 1);
  const fill = (isSolid) => {
    for (const [name, path] of Object.entries(fills)) {
      if ((opacityOf(name) === 1) === isSolid) Object.assign(pen, { fillStyle: colour(name), globalAlpha: opacityOf(name) }).fill(path);
    }
  };
  fill(false);
  for (const [name, path] of Object.entries(outlines)) {
    Object.assign(pen, { strokeStyle: colour(name), lineWidth: 2 / Math.abs(transform.a), globalAlpha: 1 }).stroke(path);
  }
  fill(true);
  pen.resetTransform();
  annotate(pen, plane, transform);
}

function annotate(pen, plane, transform) {
  const block = blockOf(cursor), gap = Math.max(24, Math.abs(transform.a), Math.abs(transform.d));
  const { x, y } = transform.transformPoint({ x: block[plane.column] + 0.5, y: block[plane.row] + 0.5 });
  const cross = new Path2D(`M0 ${y}H${x - gap}M${x + gap} ${y}H${SIDE}M${x} 0V${y - gap}M${x} ${y + gap}V${SIDE}`);
  Object.assign(pen, { strokeStyle: "#ffffffaa", lineWidth: 1.5, globalAlpha: 1 }).stroke(cross);
  Object.assign(pen, { fillStyle: "white", font: "26px sans-serif" });
  pen.fillText(plane.edges[0] ?? "", SIDE / 2 - 8, 30);
  pen.fillText(plane.edges[1] ?? "", 10, SIDE / 2 + 8);
}
