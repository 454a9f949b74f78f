// Pages are whole without this script. It adds the keys, and keeps the overview fresh while a file is read.

const LINK_OF_KEY = { ArrowLeft: "prev", ArrowRight: "next", Escape: "up" };
const ROWS_OF_KEY = { ArrowUp: -1, ArrowDown: 1 };
const POLL_MILLISECONDS = 1000;

document.addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
  if (event.target.closest("input, select")) return;
  const link = document.querySelector(`a[rel="${LINK_OF_KEY[event.key]}"]`);
  const rows = [...document.querySelectorAll("a.open")];
  if (link) {
    event.preventDefault();
    link.click();
  } else if (event.key in ROWS_OF_KEY && rows.length) {
    const row = rows[rows.indexOf(document.activeElement) + ROWS_OF_KEY[event.key]];
    if (row) event.preventDefault();
    row?.focus();
  }
});

async function followReading() {
  let overview = document.querySelector("#overview");
  const listIsPartial = overview && !("indexed" in overview.dataset);
  while (overview && "reading" in overview.dataset) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
    const page = new DOMParser().parseFromString(await (await fetch("/overview")).text(), "text/html");
    const fresh = page.querySelector("#overview");
    if (!fresh) return;
    overview.replaceWith(fresh);
    overview = fresh;
    const isChoosing = document.activeElement.closest("#rollouts");
    if (listIsPartial && "indexed" in overview.dataset && !isChoosing) return location.reload();
  }
}

followReading();
