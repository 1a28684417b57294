"use strict";
const table = document.getElementById("cohort");
const headings = [...table.tHead.rows[0].cells];

function compare(a, b) {
  if (!("value" in a.dataset)) return a.textContent.localeCompare(b.textContent, undefined, { numeric: true });
  return Math.sign(a.dataset.value - b.dataset.value) || 0;
}

// The order goes into the address and into each link, so that it is still there on the way back from a scan.
function sortBy(heading, order) {
  for (const other of headings) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", order);
  const column = heading.cellIndex, sign = order === "ascending" ? 1 : -1;
  table.append(...scans.toSorted((a, b) => sign * compare(a.rows[0].cells[column], b.rows[0].cells[column])));
  const hash = `#${new URLSearchParams({ sort: heading.textContent, order })}`;
  for (const link of table.querySelectorAll("a")) link.hash = hash;
  return hash;
}

const scans = [...table.tBodies], asked = new URLSearchParams(location.hash.slice(1));
const named = (name) => headings.find((heading) => heading.textContent === name);
for (const heading of headings) {
  heading.onclick = () => {
    const order = heading.getAttribute("aria-sort") === "ascending" ? "descending" : "ascending";
    history.replaceState(null, "", sortBy(heading, order));
  };
}
sortBy(named(asked.get("sort")) ?? named(table.dataset.sort), asked.get("order") === "ascending" ? "ascending" : "descending");
