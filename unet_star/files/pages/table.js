"use strict";
const table = document.getElementById("cohort");
const headings = [...table.tHead.rows[0].cells];

function compare(a, b) {
  if (!("value" in a.dataset)) return a.textContent.localeCompare(b.textContent, undefined, { numeric: true });
  return Math.sign(a.dataset.value - b.dataset.value) || 0;
}

function sortBy(heading, order) {
  for (const other of headings) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", order);
  const column = heading.cellIndex, sign = order === "ascending" ? 1 : -1, body = table.tBodies[0];
  body.append(...[...body.rows].sort((a, b) => sign * compare(a.cells[column], b.cells[column])));
}

for (const heading of headings) {
  heading.onclick = () => sortBy(heading, heading.getAttribute("aria-sort") === "ascending" ? "descending" : "ascending");
}
sortBy(headings.find((heading) => heading.textContent === table.dataset.sort), "descending");
