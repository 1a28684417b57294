const DIFFERENCES = [null, "flip", "gained", "other"];
const AREA = data.shape[1] * data.shape[2];
let witnessNumber = data.first;
let unpacked = {}; // of one witness at a time, since all of them would fill the memory

// A witness has only some slices, and holds its grey levels and labels as differences from the clean ones.
async function volumesOf(witness) {
  const own = await unpackAll(witness.volumes);
  for (const name of ["grey", "labels"]) {
    witness.slices.forEach((z, place) => {
      for (let i = 0; i < AREA; i++) own[name][place * AREA + i] += volumes[name][z * AREA + i];
    });
  }
  return own;
}

function witnessViews({ grey, labels, differences, change }, start) {
  const shift = (blockOf(cursor)[0] - start) * AREA;
  const paint = (i) => {
    if (data.marks[volumes.marks[i + shift]].paint === "unasked") return "unasked";
    return differences[i] && (isNearShown(i + shift) || visible(labels[i])) && DIFFERENCES[differences[i]];
  };
  return { witness: { grey, labels, paint, start }, change: { grey: change, start } };
}

function describeFlip(differences, start) {
  const entry = listed.get(orderOf(cursor)), isThinned = data.stride.some((step) => step > 1);
  if (entry?.isFlip && entry.witness === witnessNumber) return "It flips the voxel at the cursor.";
  if (!differences[start * AREA + (offsetOf(cursor) % AREA)]) return "It does not flip the voxel at the cursor.";
  return `It flips ${isThinned ? "a voxel of the dot" : "the voxel"} at the cursor.`;
}

// The artefact's largest size in one slice, from 0 to 1.
function shareIn(change, start) {
  return change.subarray(start * AREA, (start + 1) * AREA).reduce((most, level) => Math.max(most, Math.abs(level - 128)), 0) / 127;
}

function describeArtefact(witness, share) {
  if (share) return `The artefact in this slice: white is +${witness.largest}, and black −${witness.largest}`;
  return `This slice shows no artefact${witness.changed ? `; it lies in z = ${[...new Set(witness.changed)].join(" to ")}` : ""}`;
}

async function showWitness() {
  if (!controls.witness) return;
  const witness = data.witnesses[witnessNumber];
  controls.witness.ariaBusy = "true";
  if (witness && unpacked.witness !== witness) unpacked = { witness, volumes: volumesOf(witness) };
  const own = witness && (await unpacked.volumes);
  if (witness !== data.witnesses[witnessNumber]) return; // another was chosen meanwhile
  const start = witness?.slices.indexOf(blockOf(cursor)[0]) ?? NONE, isThere = start !== NONE;
  const views = { clean: volumes, ...(isThere && witnessViews(own, start)) };
  for (const canvas of controls.witness.querySelectorAll("canvas")) draw(canvas, views[canvas.dataset.view]);
  const missing = witness ? `${witness.name}. This slice of it` : "The input that flips this voxel";
  controls.shown.textContent = isThere ? `${witness.name}. ${describeFlip(own.differences, start)}` : `${missing} did not fit in the page.`;
  const share = isThere ? shareIn(own.change, start) : 0;
  controls.artefact.textContent = isThere ? describeArtefact(witness, share) : "";
  controls.strongest.hidden = !witness?.changed || share > 0.5;
  controls.writing.hidden = isThere;
  const index = witnessNumber === NONE ? "" : ` --index ${witnessNumber}`;
  controls.command.textContent = `unet-star witness .${index} --out input${witnessNumber === NONE ? "" : `-${witnessNumber}`}.npy`;
  controls.witness.ariaBusy = "false";
}
