const partsOf = (label) =>
  data.parts.filter((part) => (data.regions ? label & part.value : label === part.value)).sort((a, b) => a.value - b.value);
let chosen = 0; // the value of the class or region that is shown; 0 for all

// A label as it is drawn: 0 unless it is of the class or region that is shown.
function visible(label) {
  return !chosen ? label : data.regions ? label & chosen : label === chosen ? label : 0;
}

// Of several regions, the last one is mostly the innermost.
function colourOf(label) {
  return partsOf(label).at(-1)?.colour ?? colour("organ");
}

function nameOf(label) {
  const names = partsOf(label).map((part) => part.name);
  return names.join(" + ") || (label ? `class ${label}` : "background");
}

// Whether a block lies in the structure that is shown, or is background and nearest to it.
const isNearShown = (offset) => !chosen || visible(volumes.owners[offset]) > 0;

// A voxel in the middle of the structure that is shown, if thinning has left any.
function middleOfShown() {
  const offsets = [];
  volumes.labels.forEach((label, offset) => visible(label) && offsets.push(offset));
  if (!offsets.length) return undefined;
  const [, rows, columns] = data.shape, offset = offsets[Math.floor(offsets.length / 2)];
  const block = [offset / (rows * columns), (offset / columns) % rows, offset % columns];
  return block.map((at, axis) => Math.floor(at) * data.stride[axis]);
}
