const COLUMNS = 8; // of a list's packed rows
const WINDOW = 200; // rows of a list that are in the table at once; blank space stands for the others
const ROW_HEIGHT = 30; // pixels, as in the style sheet
const NONE = -1; // in place of a witness or a label
const orderOf = ([z, y, x]) => (z * data.fullShape[1] + y) * data.fullShape[2] + x;
const listed = new Map(); // by their order, the voxels of all lists
const firstInBlock = new Map(); // of a thinned volume, a listed voxel for each block that has one
const SORT_KEYS = {
  place: (entry) => orderOf(entry.voxel),
  label: (entry) => entry.label,
  becomes: (entry) => entry.becomes,
  mark: (entry) => (data.draws ? entry.times : entry.mark),
  witness: (entry) => data.strengths?.[entry.witness] ?? entry.witness,
};
let shownBlocks = new Set(); // those with a listed voxel of the structure that is shown
let entries = []; // of the list that is shown, in the table's order
let visited = NONE; // the row that Next and Previous go on from
let windowStart = NONE;

async function readLists() {
  for (const list of data.lists) {
    const numbers = new Int32Array((await unpack(list.rows)).buffer);
    list.entries = Array.from({ length: numbers.length / COLUMNS }, (_, row) => {
      const [z, y, x, witness, label, mark, times, becomes] = numbers.subarray(COLUMNS * row, COLUMNS * (row + 1));
      return { voxel: [z, y, x], witness, label, mark, times, becomes, isFlip: list === data.lists[0] };
    });
    for (const entry of list.entries) {
      listed.set(orderOf(entry.voxel), entry);
      if (!firstInBlock.has(offsetOf(entry.voxel))) firstInBlock.set(offsetOf(entry.voxel), entry.voxel);
    }
  }
}

function isShown({ voxel, label, becomes }) {
  return !chosen || (label ? visible(label) : isNearShown(offsetOf(voxel))) || (becomes !== NONE && visible(becomes));
}

// After a change of the list, the structure or the order.
function arrangeLists() {
  if (!controls.list) return;
  for (const option of controls.list.options) {
    const list = data.lists[option.value];
    list.shown = list.entries.filter(isShown);
    const count = chosen ? list.shown.length : list.total, isPart = chosen && list.total > list.entries.length;
    option.textContent = `voxels that ${list.name} (${isPart ? "at least " : ""}${count.toLocaleString("en")})`;
  }
  shownBlocks = new Set(chosen ? data.lists.flatMap((list) => list.shown ?? []).map((entry) => offsetOf(entry.voxel)) : []);
  entries = data.lists[controls.list.value].shown;
  const heading = controls.voxels.querySelector("[aria-sort]");
  if (heading) {
    const key = SORT_KEYS[heading.dataset.key], sign = heading.ariaSort === "ascending" ? 1 : -1;
    entries.sort((a, b) => sign * (key(a) - key(b)));
  }
  visited = windowStart = NONE;
}

function sortBy(heading) {
  const [first, second] = heading?.dataset.key === "mark" ? ["descending", "ascending"] : ["ascending", "descending"];
  const order = heading?.ariaSort === first ? second : first;
  for (const other of controls.voxels.tHead.rows[0].cells) other.ariaSort = other === heading ? order : null;
  arrangeLists();
}

// The file's (i, j, k) and the patient's mm, if the image is a scan. Padding has neither.
function inScan(voxel) {
  const [index, mm] = data.positions.map((matrix) => matrix.map((row) => row[3] + voxel.reduce((sum, at, axis) => sum + at * row[axis], 0)));
  if (index.some((at, axis) => at < -0.5 || at >= data.scanSize[axis] - 0.5)) return undefined;
  const sides = mm.map((at, axis) => `${["RL", "AP", "IS"][axis][Number(at >= 0)]} ${Math.abs(at).toFixed(1)}`);
  return [index.map(Math.round).join(", "), sides.join(", ")];
}

function markOf({ mark, times }) {
  if (!(data.draws && times)) return data.marks[mark].name;
  return data.draws === 1 ? "flipped" : `flipped in ${times.toLocaleString("en")} of ${data.draws.toLocaleString("en")} draws`;
}

function describe(voxel) {
  const i = offsetOf(voxel), entry = listed.get(orderOf(voxel)) ?? { label: volumes.labels[i], mark: volumes.marks[i] };
  const words = `Voxel (z, y, x) = (${voxel.join(", ")}): ${nameOf(entry.label)}, ${markOf(entry)}.`;
  if (!data.positions) return words;
  const [index, mm] = inScan(voxel) ?? [];
  return `${words} ${index ? `In the scan: (i, j, k) = (${index}), at ${mm} mm.` : "It is padding, outside the scan."}`;
}

function rowOf(entry) {
  const row = document.createElement("tr"), hasWitness = entry.isFlip && entry.witness !== NONE;
  const witness = hasWitness ? `${entry.witness}${data.strengths ? `, at ${data.strengths[entry.witness]}${data.unit}` : ""}` : "";
  const place = data.positions ? (inScan(entry.voxel) ?? ["outside the scan", ""]) : [];
  const becomes = entry.becomes === NONE ? "" : nameOf(entry.becomes);
  for (const text of [entry.voxel.join(", "), ...place, nameOf(entry.label), markOf(entry), witness, becomes]) {
    row.insertCell().textContent = text;
  }
  row.onclick = () => visit(entry.voxel);
  return row;
}

// The rows around those that are scrolled into view.
function fillTable() {
  const box = controls.voxels.parentElement, body = controls.voxels.tBodies[0], here = listed.get(orderOf(cursor));
  const near = Math.floor((2 * box.scrollTop) / (ROW_HEIGHT * WINDOW) - 0.5) * (WINDOW / 2);
  const start = Math.max(Math.min(near, entries.length - WINDOW), 0);
  if (start !== windowStart) {
    body.style.setProperty("--before", `${start * ROW_HEIGHT}px`);
    body.style.setProperty("--after", `${Math.max(entries.length - start - WINDOW, 0) * ROW_HEIGHT}px`);
    body.replaceChildren(...entries.slice(start, start + WINDOW).map(rowOf));
    windowStart = start;
  }
  for (const row of body.rows) row.ariaSelected = String(entries[start + row.sectionRowIndex] === here);
}

function showList() {
  if (!controls.list) return;
  const list = data.lists[controls.list.value], box = controls.voxels.parentElement;
  const row = entries.indexOf(listed.get(orderOf(cursor))), count = entries.length.toLocaleString("en");
  fillTable(); // which gives it its height
  if (row !== NONE) {
    const top = row * ROW_HEIGHT, height = box.clientHeight - 2 * ROW_HEIGHT; // without the headings and the row itself
    if (top < box.scrollTop || top > box.scrollTop + height) box.scrollTop = top - height / 2;
    visited = row;
    fillTable();
  }
  const cut = list.total > list.entries.length ? `, ${list.cut}` : "";
  controls.place.textContent = (row === NONE ? count : `${(row + 1).toLocaleString("en")} of ${count}`) + cut;
}

// To the next or the previous row, and round at the ends.
function step(direction) {
  if (!entries.length) return;
  const row = visited === NONE && direction < 0 ? -1 : visited + direction;
  visit(entries.at(row % entries.length).voxel);
}
