// The server draws everything. This refreshes the page, follows the pointer, and turns a drag into a range.
"use strict";

const LEAST_DRAG = 1; // percent of a chart's width
let pointer = null; // where on the time axis, in percent
let dragStart = null;

const data = (element, key) => ((element.parsed ??= {})[key] ??= JSON.parse(element.dataset[key]));

function showPointer() {
  const timeline = document.getElementById("timeline");
  if (!timeline) return;
  const spans = data(timeline, "spans");
  const distance = ([start, end]) => Math.max(start - pointer, pointer - end, 0);
  let at = spans.length - 1;
  if (pointer !== null) at = spans.reduce((best, span, i) => (distance(span) < distance(spans[best]) ? i : best), 0);
  for (const output of document.querySelectorAll("output")) output.value = data(output, "readings")[at];
  const [from, to] = dragStart === null ? spans[at] : [dragStart, pointer].sort((a, b) => a - b);
  for (const cursor of timeline.querySelectorAll(".cursor")) {
    cursor.setAttribute("x", `${from}%`);
    cursor.setAttribute("width", pointer === null ? 0 : `${Math.max(to - from, 0.2)}%`);
  }
}

function placeOf(event) {
  const box = event.target.closest?.(".timed")?.getBoundingClientRect();
  return box ? Math.min(Math.max((100 * (event.clientX - box.left)) / box.width, 0), 100) : null;
}

function zoom(from, to) {
  const timeline = document.getElementById("timeline");
  const [start, end] = [data(timeline, "startS"), data(timeline, "endS")];
  const address = new URL(location);
  address.searchParams.delete("last");
  for (const [key, place] of [["start", from], ["end", to]]) {
    address.searchParams.set(key, new Date(1000 * start + 10 * place * (end - start)).toISOString());
  }
  location.assign(address);
}

addEventListener("pointermove", (event) => {
  pointer = placeOf(event);
  showPointer();
});
addEventListener("pointerdown", (event) => {
  dragStart = pointer = event.button === 0 ? placeOf(event) : null;
  if (dragStart !== null) event.target.closest(".timed").setPointerCapture(event.pointerId);
});
addEventListener("pointerup", () => {
  if (dragStart !== null && pointer !== null && Math.abs(pointer - dragStart) >= LEAST_DRAG) {
    zoom(Math.min(dragStart, pointer), Math.max(dragStart, pointer));
  }
  dragStart = null;
});
addEventListener("pointercancel", () => (dragStart = null));

const PATIENCE_MS = 5000; // for an answer, before the page counts as stale
let updated = new Date(); // when what is shown was fetched
let asked = null; // when the request that is under way was made
let hasFailed = false;
let timer = null;

const periodMs = () => 1000 * document.querySelector("main").dataset.refreshS;

// By age, so that no way of missing a refresh can leave the page looking fresh.
function showFreshness() {
  const now = Date.now();
  const isUnanswered = hasFailed || (asked !== null && now - asked > PATIENCE_MS);
  const isOld = now - updated > periodMs() + PATIENCE_MS;
  const words = isUnanswered ? "No answer since" : isOld ? "Not updated since" : "Updated";
  const text = `${words} ${updated.toISOString().slice(11, 19)} UTC`;
  const status = document.getElementById("freshness");
  document.body.classList.toggle("stale", isUnanswered || isOld);
  if (status.textContent !== text) status.textContent = text;
}

async function refresh() {
  if (asked !== null) return;
  clearTimeout(timer);
  if (!document.hidden) {
    asked = Date.now();
    try {
      // The first look at months of records may take this long.
      const text = await (await fetch(location, { signal: AbortSignal.timeout(120_000) })).text();
      const main = new DOMParser().parseFromString(text, "text/html").querySelector("main");
      if (!main) throw new Error("not a page of the dashboard");
      hasFailed = false;
      if (dragStart === null && getSelection().type !== "Range") {
        document.querySelector("main").replaceWith(main);
        updated = new Date();
        showPointer();
      }
    } catch {
      hasFailed = true;
    }
    asked = null;
  }
  showFreshness();
  timer = setTimeout(refresh, periodMs());
}

document.addEventListener("visibilitychange", refresh);
setInterval(showFreshness, 500);
timer = setTimeout(refresh, periodMs());
showFreshness();
