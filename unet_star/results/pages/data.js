const data = JSON.parse(document.getElementById("data").textContent);
const controls = Object.fromEntries([...document.querySelectorAll("#viewer [id]")].map((element) => [element.id, element]));
const cursor = [...data.cursor]; // a voxel of the model's grid; the volumes have one value for each block of `data.stride`
const blockOf = (voxel) => voxel.map((at, axis) => Math.floor(at / data.stride[axis]));
const offsetOf = (voxel) => blockOf(voxel).reduce((offset, at, axis) => offset * data.shape[axis] + at);

async function unpack(text) {
  const binary = atob(text), bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

async function unpackAll(texts) {
  return Object.fromEntries(await Promise.all(Object.entries(texts).map(async ([name, text]) => [name, await unpack(text)])));
}
