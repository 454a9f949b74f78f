// Pages are whole without this script. It adds the keys, carries ticks from page to page, and keeps a page
// fresh as files are read or change.

const LINK_OF_KEY = { ArrowLeft: "prev", ArrowRight: "next", Escape: "up" };
const ROWS_OF_KEY = { ArrowUp: -1, ArrowDown: 1 };
const POLL_MILLISECONDS = 1000;

const all = (selector, root = document) => [...root.querySelectorAll(selector)];

document.addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
  if (event.target.closest("input:not([type=checkbox]), select")) return;
  const link = document.querySelector(`a[rel="${LINK_OF_KEY[event.key]}"]`);
  const rows = all("a.open");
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

// An address is a rollout's number and a fingerprint of its line. The number changes if rows move.
const fingerprint = (address) => address.split("-")[1];
const storedTicks = () => JSON.parse(sessionStorage.getItem("ticks") ?? "[]");

function showTicks(ticks) {
  const boxes = all("[form=pair]");
  for (const box of boxes) box.checked = ticks.includes(box.value);
  ticks = ticks.map((tick) => {
    if (boxes.some((box) => box.value === tick)) return tick;
    const moved = boxes.find((box) => !box.checked && fingerprint(box.value) === fingerprint(tick));
    if (moved) moved.checked = true;
    return moved?.value ?? tick;
  });
  sessionStorage.setItem("ticks", JSON.stringify(ticks));
  const [compare, clear] = all("#pair button");
  if (!compare) return;
  compare.disabled = ticks.length !== 2;
  clear.hidden = !ticks.length;
  clear.textContent = `Untick ${ticks.length}`;
}

document.addEventListener("change", ({ target }) => {
  if (!target.matches("[form=pair]")) return;
  const others = storedTicks().filter((tick) => tick !== target.value);
  showTicks(target.checked ? [...others, target.value] : others);
});
document.addEventListener("click", ({ target }) => target.matches("#pair .untick") && showTicks([]));
document.addEventListener("formdata", ({ target, formData }) => {
  if (target.id !== "pair") return;
  formData.delete("rollout");
  for (const tick of storedTicks()) formData.append("rollout", tick);
});

// Each live part as the server last sent it. What the reader has opened or closed since is no change.
const sent = new Map(all("[data-live]").map((part) => [part.id, part.outerHTML]));

async function redraw() {
  const response = await fetch(location.href);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const parts = all("[data-live]", page);
  const isOtherPage = page.title !== document.title || parts.some((part) => !sent.has(part.id));
  if (isOtherPage) return new Promise(() => location.reload());
  const focused = document.activeElement.closest("a.open")?.textContent;
  const list = document.querySelector("#rollouts") ?? document.body;
  const top = list.getBoundingClientRect().top;
  for (const part of parts.filter((part) => sent.get(part.id) !== part.outerHTML)) {
    const old = document.getElementById(part.id);
    sent.set(part.id, part.outerHTML);
    for (const open of all("details[id][open]", old)) part.querySelector(`#${open.id}`)?.setAttribute("open", "");
    old.replaceWith(part);
  }
  Object.assign(document.body.dataset, page.body.dataset);
  if (scrollY) scrollBy(0, list.getBoundingClientRect().top - top);
  all("a.open").find((row) => row.textContent === focused)?.focus({ preventScroll: true });
  showTicks(storedTicks());
}

async function keepFresh() {
  const pause = () => new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  for (const state = document.body.dataset; ; ) {
    try {
      if (!state.searching) {
        await pause();
        if (document.hidden || (await (await fetch("/version")).text()) === state.version) continue;
      }
      await redraw();
    } catch {
      await pause(); // the viewer has stopped
    }
  }
}

const canonical = document.querySelector("link[rel=canonical]");
if (canonical) history.replaceState(null, "", canonical.href + location.search);
addEventListener("pageshow", () => showTicks(storedTicks()));
document.querySelector(".conversation mark")?.scrollIntoView({ block: "center" });
keepFresh();
