// Pages are whole without this script. It adds the keys, and keeps the list fresh as files are read or change.

const LINK_OF_KEY = { ArrowLeft: "prev", ArrowRight: "next", Escape: "up" };
const ROWS_OF_KEY = { ArrowUp: -1, ArrowDown: 1 };
const POLL_MILLISECONDS = 1000;

document.addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
  if (event.target.closest("input:not([type=checkbox]), select")) return;
  const link = document.querySelector(`a[rel="${LINK_OF_KEY[event.key]}"]`);
  const rows = [...document.querySelectorAll("a.open")];
  const search = document.querySelector("[name=search][type=search]");
  if (event.key === "/" && search) {
    event.preventDefault();
    search.focus();
  } else if (link) {
    event.preventDefault();
    link.click();
  } else if (event.key in ROWS_OF_KEY && rows.length) {
    const row = rows[rows.indexOf(document.activeElement) + ROWS_OF_KEY[event.key]];
    if (row) event.preventDefault();
    row?.focus();
  }
});

const ticked = () => [...document.querySelectorAll("[form=pair]:checked")];

function allowComparing() {
  const button = document.querySelector("#pair button");
  if (button) button.disabled = ticked().length !== 2;
}

async function redraw() {
  const response = await fetch(location.href);
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const chosen = ticked().map((box) => box.value);
  const focused = document.activeElement.closest("a.open")?.textContent;
  const list = document.querySelector("#rollouts");
  const top = list.getBoundingClientRect().top;
  page.querySelector("#overview details")?.toggleAttribute("open", !!document.querySelector("#overview details[open]"));
  for (const id of ["notices", "overview", "results"]) {
    const [old, fresh] = [document, page].map((root) => root.getElementById(id));
    if (!old.isEqualNode(fresh)) old.replaceWith(fresh);
  }
  if (scrollY) scrollBy(0, list.getBoundingClientRect().top - top);
  for (const box of document.querySelectorAll("[form=pair]")) box.checked = chosen.includes(box.value);
  [...document.querySelectorAll("a.open")].find((row) => row.textContent === focused)?.focus({ preventScroll: true });
  allowComparing();
}

async function keepFresh() {
  const pause = () => new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  for (let results; (results = document.querySelector("#results")); ) {
    try {
      if (!("searching" in results.dataset)) {
        await pause();
        if (document.hidden || (await (await fetch("/version")).text()) === results.dataset.version) continue;
      }
      await redraw();
    } catch {
      await pause(); // the viewer has stopped, or a file is being replaced
    }
  }
}

document.addEventListener("change", allowComparing);
addEventListener("pageshow", allowComparing);
document.querySelector(".conversation mark")?.scrollIntoView({ block: "center" });
keepFresh();
