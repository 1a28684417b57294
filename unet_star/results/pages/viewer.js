const sliders = document.querySelectorAll("[data-axis]");
let volumes;

function paintOfMark(i) {
  const { paint } = data.marks[volumes.marks[i]];
  return paint && (paint === "unasked" || isNearShown(i) || shownBlocks.has(i)) && paint;
}

function refresh() {
  for (const canvas of controls.planes.querySelectorAll("canvas")) draw(canvas, { ...volumes, paint: paintOfMark });
  for (const slider of sliders) slider.value = blockOf(cursor)[slider.dataset.axis];
  controls.readout.textContent = describe(cursor);
  if (controls.worst) controls.worst.disabled = !data.worst[chosen];
  showList();
  showWitness();
}

// The witness stays. So does the picture of a `held` plane, which would otherwise jump away under the mouse.
function goTo(voxel, held) {
  cursor.splice(0, 3, ...voxel);
  for (const plane of data.planes) if (plane !== held) plane.centre = [...voxel];
  refresh();
}

// The same, and a flipped voxel brings its own witness.
function visit(voxel, held) {
  const entry = listed.get(orderOf(voxel));
  if (entry?.isFlip) witnessNumber = entry.witness;
  goTo(voxel, held);
}

// `changes` has the new block along some axes. A block with a listed voxel stands for that voxel.
function voxelAt(changes) {
  const block = Object.assign(blockOf(cursor), changes);
  const corner = block.map((at, axis) => Math.min(Math.max(at, 0), data.shape[axis] - 1) * data.stride[axis]);
  return firstInBlock.get(offsetOf(corner)) ?? corner;
}

function goToWorst() {
  witnessNumber = data.worst[chosen].number;
  goTo(data.worst[chosen].voxel);
}

// To the structure's worst draw, or else to its first listed voxel, or else to its middle.
function showPart(value) {
  controls.part.value = chosen = Number(value);
  arrangeLists();
  if (data.worst[chosen] && controls.list.value === "0") goToWorst();
  else visit(entries[0]?.voxel ?? middleOfShown() ?? cursor);
}

function pick({ target: canvas, offsetX, offsetY }) {
  const plane = data.planes[canvas.dataset.plane], scale = SIDE / canvas.clientWidth;
  const { x, y } = transformOf(plane).inverse().transformPoint({ x: offsetX * scale, y: offsetY * scale });
  visit(voxelAt({ [plane.column]: Math.floor(x), [plane.row]: Math.floor(y) }), plane);
}

// N and P work anywhere. The arrows belong to a picture or the list only while it has the focus, so the page still scrolls.
function press(event) {
  const { key, target } = event, plane = data.planes[target.dataset.plane];
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const along = { n: 1, p: -1, ...(target.matches(".list") && { arrowdown: 1, arrowup: -1 }) }[key.toLowerCase()];
  const right = plane?.flipColumn ? -1 : 1, down = plane?.flipRow ? -1 : 1;
  const [axis, by] = (plane && {
    ArrowLeft: [plane.column, -right], ArrowRight: [plane.column, right], ArrowUp: [plane.row, -down], ArrowDown: [plane.row, down],
    PageUp: [plane.normal, 1], PageDown: [plane.normal, -1],
  }[key]) ?? [];
  if (along) step(along);
  else if (by) (axis === plane.normal ? goTo : visit)(voxelAt({ [axis]: blockOf(cursor)[axis] + by }));
  else return;
  event.preventDefault();
}

function listen() {
  const on = (name, event, act) => controls[name]?.addEventListener(event, act);
  const reorder = (heading) => {
    sortBy(heading);
    visit(entries[0]?.voxel ?? cursor);
  };
  for (const canvas of document.querySelectorAll("canvas")) canvas.onclick = pick;
  for (const slider of sliders) slider.oninput = () => goTo(voxelAt({ [slider.dataset.axis]: Number(slider.value) }));
  for (const heading of document.querySelectorAll("th[data-key]")) heading.onclick = () => reorder(heading);
  for (const link of document.querySelectorAll("a[data-part]")) link.onclick = () => showPart(link.dataset.part);
  on("overlay", "input", refresh);
  on("zoom", "input", () => goTo([...cursor]));
  on("part", "input", () => showPart(controls.part.value));
  on("list", "input", () => reorder(null));
  on("next", "click", () => step(1));
  on("previous", "click", () => step(-1));
  on("worst", "click", goToWorst);
  on("strongest", "click", () => goTo(voxelAt({ 0: data.witnesses[witnessNumber].strongest })));
  controls.voxels?.parentElement.addEventListener("scroll", fillTable);
  document.onkeydown = press;
}

async function start() {
  volumes = await unpackAll(data.volumes);
  await readLists();
  controls.zoom.value = openingZoom();
  arrangeLists();
  listen();
  goTo(data.cursor);
}

start();
