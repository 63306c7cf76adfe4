// Sort a table by the heading that was clicked. What is unknown goes last, either way.
for (const head of document.querySelectorAll("th")) {
  head.addEventListener("click", () => {
    const numeric = head.classList.contains("number");
    const before = head.getAttribute("aria-sort");
    const sign = (before ? before === "ascending" : numeric) ? -1 : 1;
    const body = head.closest("table").tBodies[0];
    const rows = [...body.rows].sort((...pair) => {
      const [a, b] = pair.map((row) => row.cells[head.cellIndex]);
      if (!numeric) return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
      const [x, y] = [a.dataset.number, b.dataset.number];
      return x === undefined || y === undefined ? (x === undefined) - (y === undefined) : sign * (x - y);
    });
    for (const row of rows) body.append(row);
    for (const other of head.parentNode.cells) other.removeAttribute("aria-sort");
    head.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  });
}
