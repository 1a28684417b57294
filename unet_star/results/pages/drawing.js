const SIDE = 640; // of a canvas, in pixels
const LEAST_DOT = 8; // pixels to which a flip is enlarged
const OPENING_DOT = 14; // pixels of a block, at the zoom that the page opens with
const TINTS = ["unknown", "unasked"]; // marks that let the image show through
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const extentOf = (plane) => Math.max(...[plane.row, plane.column].map((axis) => data.shape[axis] * data.spacing[axis]));

function openingZoom() {
  const [plane] = data.planes, finest = Math.min(data.spacing[plane.row], data.spacing[plane.column]);
  return (OPENING_DOT * extentOf(plane)) / (SIDE * finest);
}

// From a plane's (column, row) to canvas pixels: true to the spacing, and as near its centre as the volume allows.
function transformOf(plane) {
  const along = (axis, flip) => {
    const scale = (controls.zoom.value * SIDE * data.spacing[axis]) / extentOf(plane), length = data.shape[axis];
    const reach = Math.min(SIDE / scale, length) / 2;
    const centre = Math.min(Math.max(blockOf(plane.centre)[axis] + 0.5, reach), length - reach);
    return flip ? [-scale, SIDE / 2 + scale * centre] : [scale, SIDE / 2 - scale * centre];
  };
  const [width, left] = along(plane.column, plane.flipColumn), [height, top] = along(plane.row, plane.flipRow);
  return new DOMMatrix([width, 0, 0, height, left, top]);
}

// A view has `grey` levels, and may have `labels` and the `paint` of a marked voxel. Its slice starts at `start`.
function paths(plane, { grey, labels, paint, start }) {
  const { shape } = data, [rows, columns] = [shape[plane.row], shape[plane.column]];
  const strides = [shape[1] * shape[2], shape[2], 1], pixels = new ImageData(columns, rows);
  const organs = {}, outlines = {}, marks = {}; // by label, by label and by paint
  const add = (group, name, ...box) => (group[name] ??= new Path2D()).rect(...box);
  for (let row = 0; row < rows; row++) {
    for (let column = 0; column < columns; column++) {
      const i = start * strides[plane.normal] + row * strides[plane.row] + column * strides[plane.column];
      pixels.data.set([grey[i], grey[i], grey[i], 255], 4 * (row * columns + column));
      if (!labels) continue;
      const label = visible(labels[i]), name = paint?.(i);
      if (name) add(marks, name, column, row, 1, 1);
      else if (label) add(organs, label, column, row, 1, 1);
      const above = row ? visible(labels[i - strides[plane.row]]) : label;
      const beside = column ? visible(labels[i - strides[plane.column]]) : label;
      if (above !== label) add(outlines, Math.max(above, label), column, row, 1, 0);
      if (beside !== label) add(outlines, Math.max(beside, label), column, row, 0, 1);
    }
  }
  return { pixels, organs, outlines, marks };
}

function draw(canvas, view) {
  canvas.width = canvas.height = SIDE;
  const pen = canvas.getContext("2d");
  pen.fillRect(0, 0, SIDE, SIDE); // a printer may leave out the style sheet's background
  if (!view) return;
  const plane = data.planes[canvas.dataset.plane], transform = transformOf(plane);
  const { pixels, ...layers } = paths(plane, { start: blockOf(cursor)[plane.normal], ...view });
  const slice = new OffscreenCanvas(pixels.width, pixels.height);
  slice.getContext("2d").putImageData(pixels, 0, 0);
  pen.imageSmoothingEnabled = false;
  pen.setTransform(transform);
  pen.drawImage(slice, 0, 0);
  pen.resetTransform();
  if (controls.overlay.checked) overlay(pen, layers, transform);
  annotate(pen, plane, transform);
}

// The paths are transformed, and not the pen, so that a line has one width whatever the spacing.
function overlay(pen, { organs, outlines, marks }, transform) {
  const dot = Math.min(Math.abs(transform.a), Math.abs(transform.d));
  const paint = (path, style, opacity, lineWidth) => {
    const placed = new Path2D();
    placed.addPath(path, transform);
    Object.assign(pen, { fillStyle: style, strokeStyle: style, globalAlpha: opacity }).fill(placed);
    if (lineWidth > 0) Object.assign(pen, { lineWidth }).stroke(placed);
  };
  const flips = Object.keys(marks).filter((name) => !TINTS.includes(name));
  for (const [label, path] of Object.entries(organs)) paint(path, colourOf(Number(label)), 0.35, 0);
  for (const name of TINTS.filter((name) => name in marks)) paint(marks[name], colour(name), 0.7, 0);
  for (const [label, path] of Object.entries(outlines)) paint(path, colourOf(Number(label)), 1, 2);
  for (const name of flips) paint(marks[name], colour(name), 1, LEAST_DOT - dot);
  pen.globalAlpha = 1;
}

// White with a black rim, so that it shows on bone as on air.
function annotate(pen, plane, transform) {
  const block = blockOf(cursor), gap = Math.max(24, Math.abs(transform.a), Math.abs(transform.d));
  const { x, y } = transform.transformPoint({ x: block[plane.column] + 0.5, y: block[plane.row] + 0.5 });
  const cross = new Path2D(`M0 ${y}H${x - gap}M${x + gap} ${y}H${SIDE}M${x} 0V${y - gap}M${x} ${y + gap}V${SIDE}`);
  if (controls.overlay.checked) {
    Object.assign(pen, { strokeStyle: "#00000066", lineWidth: 4 }).stroke(cross);
    Object.assign(pen, { strokeStyle: "#ffffffcc", lineWidth: 1.5 }).stroke(cross);
  }
  Object.assign(pen, { fillStyle: "white", strokeStyle: "black", lineWidth: 7, lineJoin: "round", font: "bold 30px sans-serif" });
  for (const [letter = "", ...place] of [[plane.edges[0], SIDE / 2 - 10, 34], [plane.edges[1], 10, SIDE / 2 + 10]]) {
    pen.strokeText(letter, ...place);
    pen.fillText(letter, ...place);
  }
}
