const data = JSON.parse(document.getElementById("data").textContent);
const controls = Object.fromEntries([...document.querySelectorAll("#viewer [id]")].map((element) => [element.id, element]));
const sliders = document.querySelectorAll("[data-axis]");
const cursor = data.cursor; // a voxel of the model's grid; the volumes have one value for each block of `data.stride`
const blockOf = (voxel) => voxel.map((at, axis) => Math.floor(at / data.stride[axis]));
const offsetOf = (voxel) => blockOf(voxel).reduce((offset, at, axis) => offset * data.shape[axis] + at);
const DIFFERENCES = [null, "flip", "gained", "other"];
let volumes, witness;

async function unpack(text) {
  const binary = atob(text), bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

async function unpackAll(texts) {
  return Object.fromEntries(await Promise.all(Object.entries(texts).map(async ([name, text]) => [name, await unpack(text)])));
}

// A flipped voxel's own witness; for any other, the last one shown, as long as it has this slice.
function chooseWitness() {
  const entry = listed.get(orderOf(cursor)), isFlip = entry?.list === data.lists[0], [z] = blockOf(cursor);
  witness = isFlip ? data.witnesses[entry.witness] : witness?.slices.includes(z) ? witness : data.witnesses[data.first];
  if (!controls.shown) return;
  const command = `unet-star witness DIR --voxel ${cursor.join(",")} --out FILE`;
  if (!witness) {
    controls.shown.textContent = `The input that flips this voxel did not fit in the page. ${command} writes it.`;
    controls.artefact.textContent = "";
    return;
  }
  const start = witness.slices.indexOf(z), area = data.shape[1] * data.shape[2];
  const flips = isFlip || witness.volumes.differences[start * area + (offsetOf(cursor) % area)];
  controls.shown.textContent = `${witness.name}. It ${flips ? "flips" : "does not flip"} the voxel at the cursor.`;
  const isFlat = witness.volumes.change.subarray(start * area, (start + 1) * area).every((level) => level === 128);
  const elsewhere = witness.changed ? `; it lies in z = ${[...new Set(witness.changed)].join(" to ")}` : "";
  controls.artefact.textContent = isFlat
    ? `This slice shows no artefact${elsewhere}`
    : `The artefact in this slice: white is +${witness.largest}, and black −${witness.largest}`;
}

function viewOf(name) {
  if (name === "verdicts") return { ...volumes, paint: (i) => data.marks[volumes.marks[i]].paint };
  if (name === "clean") return volumes;
  if (!witness) return null;
  const { grey, labels, differences, change } = witness.volumes, start = witness.slices.indexOf(blockOf(cursor)[0]);
  const shift = (blockOf(cursor)[0] - start) * data.shape[1] * data.shape[2];
  const paint = (i) => DIFFERENCES[differences[i]] || (data.marks[volumes.marks[i + shift]].paint === "unasked" && "unasked");
  return name === "change" ? { grey: change, start } : { grey, labels, paint, start };
}

function refresh() {
  chooseWitness();
  for (const canvas of document.querySelectorAll("canvas")) draw(canvas, viewOf(canvas.dataset.view));
  for (const slider of sliders) slider.value = blockOf(cursor)[slider.dataset.axis];
  controls.readout.textContent = describe(cursor);
  showList();
}

function goTo(voxel) {
  cursor.splice(0, 3, ...voxel);
  refresh();
}

// `changes` has the new block along some axes. A block with a listed voxel stands for that voxel.
function goToBlock(changes) {
  const block = Object.assign(blockOf(cursor), changes);
  const corner = block.map((at, axis) => Math.min(Math.max(at, 0), data.shape[axis] - 1) * data.stride[axis]);
  goTo(firstInBlock.get(offsetOf(corner)) ?? corner);
}

function pick({ target: canvas, offsetX, offsetY }) {
  const plane = data.planes[canvas.dataset.plane], scale = SIDE / canvas.clientWidth;
  const { x, y } = transformOf(plane).inverse().transformPoint({ x: offsetX * scale, y: offsetY * scale });
  goToBlock({ [plane.column]: Math.floor(x), [plane.row]: Math.floor(y) });
}

// N and P work anywhere. The arrows belong to a picture or the list only while it has the focus, so the page still scrolls.
function press(event) {
  const { key, target } = event, plane = data.planes[target.dataset.plane];
  if (event.ctrlKey || event.metaKey || event.altKey || target.tagName === "SELECT") return;
  const along = { n: 1, p: -1, ...(target.contains(controls.voxels) && target.tabIndex === 0 && { arrowdown: 1, arrowup: -1 }) }[key.toLowerCase()];
  const right = plane?.flipColumn ? -1 : 1, down = plane?.flipRow ? -1 : 1;
  const [axis, by] = (plane && {
    ArrowLeft: [plane.column, -right], ArrowRight: [plane.column, right], ArrowUp: [plane.row, -down], ArrowDown: [plane.row, down],
    PageUp: [plane.normal, 1], PageDown: [plane.normal, -1],
  }[key]) ?? [];
  if (along) step(along);
  else if (by) goToBlock({ [axis]: blockOf(cursor)[axis] + by });
  else return;
  event.preventDefault();
}

async function start() {
  volumes = await unpackAll(data.volumes);
  await Promise.all(Object.values(data.witnesses).map(async (one) => (one.volumes = await unpackAll(one.volumes))));
  await readLists();
  for (const canvas of document.querySelectorAll("canvas")) canvas.onclick = pick;
  for (const slider of sliders) slider.oninput = () => goToBlock({ [slider.dataset.axis]: Number(slider.value) });
  for (const name of ["overlay", "zoom", "part"]) controls[name]?.addEventListener("input", refresh);
  controls.list?.addEventListener("input", () => goTo(shownList().entries[0].voxel));
  controls.next?.addEventListener("click", () => step(1));
  controls.previous?.addEventListener("click", () => step(-1));
  document.onkeydown = press;
  refresh();
}

start();
