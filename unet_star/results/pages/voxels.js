const PAGE = 200; // rows of a list that are in the table at once
const NO_WITNESS = -1;
const orderOf = ([z, y, x]) => (z * data.fullShape[1] + y) * data.fullShape[2] + x;
const listed = new Map(); // by their order, the voxels of all lists
const firstInBlock = new Map(); // of a thinned volume, a listed voxel for each block that has one
let tablePage = "";

async function readLists() {
  for (const list of data.lists) {
    const numbers = new Int32Array((await unpack(list.rows)).buffer);
    list.entries = Array.from({ length: numbers.length / 6 }, (_, row) => {
      const [z, y, x, witness, label, mark] = numbers.subarray(6 * row, 6 * row + 6);
      return { voxel: [z, y, x], witness, label, mark, list, row };
    });
    for (const entry of list.entries) {
      listed.set(orderOf(entry.voxel), entry);
      if (!firstInBlock.has(offsetOf(entry.voxel))) firstInBlock.set(offsetOf(entry.voxel), entry.voxel);
    }
  }
}

const shownList = () => data.lists[controls.list?.value];

function nameOf(label) {
  const names = data.parts.filter((part) => (data.regions ? label & part.value : label === part.value)).map((part) => part.name);
  return names.join(" + ") || (label ? `class ${label}` : "background");
}

// The file's (i, j, k) and the patient's mm, if the image is a scan.
function inScan(voxel) {
  if (!data.positions) return [];
  const [index, mm] = data.positions.map((matrix) => matrix.map((row) => row[3] + voxel.reduce((sum, at, axis) => sum + at * row[axis], 0)));
  const sides = mm.map((at, axis) => `${["RL", "AP", "IS"][axis][Number(at >= 0)]} ${Math.abs(at).toFixed(1)}`);
  return [index.map(Math.round).join(", "), sides.join(", ")];
}

function describe(voxel) {
  const i = offsetOf(voxel), { label, mark } = listed.get(orderOf(voxel)) ?? { label: volumes.labels[i], mark: volumes.marks[i] };
  const [index, mm] = inScan(voxel), place = index ? ` In the scan: (i, j, k) = (${index}), at ${mm} mm.` : "";
  return `Voxel (z, y, x) = (${voxel.join(", ")}): ${nameOf(label)}, ${data.marks[mark].name}.${place}`;
}

function rowOf(entry) {
  const row = document.createElement("tr"), hasWitness = entry.list === data.lists[0] && entry.witness !== NO_WITNESS;
  const witness = hasWitness ? `${entry.witness}${data.strengths ? `, at ${data.strengths[entry.witness]}` : ""}` : "";
  for (const text of [entry.voxel.join(", "), ...inScan(entry.voxel), nameOf(entry.label), data.marks[entry.mark].name, witness]) {
    row.insertCell().textContent = text;
  }
  row.onclick = () => goTo(entry.voxel);
  return row;
}

function showList() {
  const list = shownList();
  if (!list) return;
  const here = listed.get(orderOf(cursor)), row = here?.list === list ? here.row : -1, body = controls.voxels.tBodies[0];
  const start = Math.floor(Math.max(row, 0) / PAGE) * PAGE, count = list.entries.length.toLocaleString("en");
  if (tablePage !== `${list.name} ${start}`) body.replaceChildren(...list.entries.slice(start, start + PAGE).map(rowOf));
  tablePage = `${list.name} ${start}`;
  for (const other of body.rows) other.ariaSelected = String(other.sectionRowIndex === row - start);
  const box = controls.voxels.parentElement, top = body.rows[row - start]?.offsetTop;
  if (top < box.scrollTop + 40 || top > box.scrollTop + box.clientHeight - 40) box.scrollTop = top - box.clientHeight / 2;
  controls.place.textContent = (row < 0 ? count : `${(row + 1).toLocaleString("en")} of ${count}`) + (list.total > list.entries.length ? ", evenly spaced" : "");
}

// To the list's next voxel after the cursor, or the last before it, and round at the ends.
function step(direction) {
  const entries = shownList()?.entries, here = orderOf(cursor);
  if (!entries) return;
  const found = direction > 0 ? entries.find((one) => orderOf(one.voxel) > here) : entries.findLast((one) => orderOf(one.voxel) < here);
  goTo((found ?? entries.at(direction > 0 ? 0 : -1)).voxel);
}
