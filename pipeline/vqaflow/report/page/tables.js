// The responsive layout of each table, and its copy and save controls.

const INITIAL_ROW_COUNT = 24;
const NARROW_VIEWPORT = matchMedia("(max-width: 50rem)");

// If the table overflows `container`, wrap its cells. If it still overflows, show each row as a card on a narrow
// viewport, or else scroll it horizontally with sticky row labels.
function fitTable(container) {
  const isOverflowing = () => container.scrollWidth > container.clientWidth;
  const labels = [...container.querySelectorAll(".label")];
  for (const label of labels) label.style.left = "";
  container.classList.remove("is-wide", "is-stacked");
  container.classList.toggle("is-wide", isOverflowing());
  if (isOverflowing() && NARROW_VIEWPORT.matches) container.classList.replace("is-wide", "is-stacked");
  container.previousElementSibling.hidden = !isOverflowing();
  container.tabIndex = isOverflowing() ? 0 : -1;
  const offsets = labels.map((label) => label.offsetLeft);
  for (const [index, label] of labels.entries()) label.style.left = `${offsets[index]}px`;
}

for (const article of document.querySelectorAll("[data-table]")) {
  const textByExtension = data.exports[article.dataset.table];
  const status = findElement("[role=status]", article);
  for (const link of article.querySelectorAll("[data-save]")) {
    link.href = URL.createObjectURL(new Blob([textByExtension[link.dataset.save]], { type: "text/plain;charset=utf-8" }));
  }
  for (const button of article.querySelectorAll("[data-copy]")) {
    button.onclick = async () => {
      try {
        await navigator.clipboard.writeText(textByExtension[button.dataset.copy]);
        status.textContent = "Copied.";
      } catch {
        status.textContent = "The browser denied access to the clipboard. Use save.";
      }
    };
  }
  const container = findElement(".scroll", article);
  const rows = [...article.querySelectorAll("tbody tr")];
  const renderRows = () => {
    const visibleRows = limitItems(rows, INITIAL_ROW_COUNT, "row", findElement(".show-all", article), article.id, renderRows);
    for (const [index, row] of rows.entries()) row.hidden = index >= visibleRows.length;
    fitTable(container);
  };
  renderRows();
  addEventListener("resize", () => fitTable(container));
}
