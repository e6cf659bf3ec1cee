// The server defines each chart and Vega draws it. This follows the pointer and the keys, and renews the page.
"use strict";

const all = (selector) => [...document.querySelectorAll(selector)];
const parsed = (element, key) => {
  const text = element.dataset[key];
  if (element[`${key}Text`] !== text) Object.assign(element, { [`${key}Text`]: text, [key]: JSON.parse(text) });
  return element[key];
};

// Charts are drawn as they come into sight, so that thirty classes open as quickly as three.
async function draw(plot, isHidden = false) {
  const figure = plot.parentElement;
  const { spec } = parsed(figure, "chart");
  plot.style.height = `${spec.height}px`;
  const { top, bottom, width } = plot.getBoundingClientRect();
  const wanted = `${width} ${figure.dataset.chart}`;
  if (plot.wanted === wanted || !(isHidden || (bottom > -100 && top < innerHeight + 100))) return;
  plot.wanted = wanted;
  // With `ast`, expressions are interpreted, and the page's policy can forbid eval.
  const options = { mode: "vega", renderer: "svg", ast: true, actions: false, tooltip: false, defaultStyle: false };
  const frame = document.createElement("div");
  const { view } = await vegaEmbed(frame, { ...spec, width }, options);
  if (plot.wanted !== wanted) return view.finalize();
  plot.view?.finalize();
  Object.assign(plot, { view, drawn: wanted });
  plot.replaceChildren(frame);
  showCursor(plot);
}
const drawAll = () => Promise.all(all(".plot").map((plot) => draw(plot)));

let chosen = null; // the times from where a drag began to the pointer, in ms
let pressedAt = null; // where a drag began, in pixels
const LEAST_DRAG_PX = 8;
const spans = () => parsed(document.getElementById("when"), "spans");
const stepAt = (time) => Math.max(spans().findLastIndex(([start]) => start <= time), 0);
const isTimed = (plot) => plot?.view && plot.parentElement.chart.spec.signals?.[0].name === "cursor";
const isRange = () => chosen !== null && chosen[0] !== chosen[1];

function placeOf(event, plot) {
  const { left, top } = plot.getBoundingClientRect();
  const { padding } = plot.parentElement.chart.spec;
  return [event.clientX - left - padding.left, event.clientY - top - padding.top];
}

function showCursor(plot) {
  if (!isTimed(plot)) return;
  const cursor = isRange() ? chosen.toSorted((a, b) => a - b) : chosen ? spans()[stepAt(chosen[1])] : [0, 0];
  plot.view.signal("cursor", cursor).runAsync();
}

function choose(times) {
  chosen = times;
  if (!document.getElementById("when")) return;
  for (const output of all("[data-readings]")) output.value = parsed(output, "readings").at(chosen ? stepAt(chosen[1]) : -1);
  document.getElementById("choose").hidden = !isRange();
  all(".plot").forEach(showCursor);
}

// The address holds the view, so that it can be shared and the Back button undoes a step.
function go(changes) {
  const address = new URL(location);
  for (const [key, value] of Object.entries(changes)) address.searchParams[value === null ? "delete" : "set"](key, value);
  history.pushState(null, "", address);
  return refresh(true);
}

function zoom() {
  const [start, end] = chosen.map((time) => new Date(time).toISOString()).sort();
  const [first, last] = document.querySelector("[name=brush]:checked")?.value.split(" ") ?? ["start", "end"];
  choose(null);
  go({ last: null, [first]: start, [last]: end });
}

// No pointer could hit a step that is a dot between two gaps, so one close by will do.
function snapped(time, pixelOf) {
  const isWide = (at) => pixelOf(spans()[at][1]) - pixelOf(spans()[at][0]) > LEAST_DRAG_PX;
  const isNear = (at) => spans()[at] && !isWide(at) && Math.abs(pixelOf(spans()[at][0]) - pixelOf(time)) < LEAST_DRAG_PX;
  const at = stepAt(time);
  return (isWide(at) && spans()[[at - 1, at + 1].find(isNear)]?.[0]) || time;
}

function follow(event) {
  const plot = event.target.closest?.(".plot");
  const isMouse = event.pointerType === "mouse";
  if (!isTimed(plot)) return isMouse && chosen && !isRange() && choose(null);
  const [x] = placeOf(event, plot);
  const timeAt = (px) => +plot.view.scale("x").invert(px);
  if (event.type === "pointerdown" && event.button === 0) {
    pressedAt = x;
    plot.setPointerCapture(event.pointerId);
  }
  const isDrag = pressedAt !== null && Math.abs(x - pressedAt) >= LEAST_DRAG_PX;
  choose(isDrag ? [timeAt(pressedAt), timeAt(x)] : Array(2).fill(snapped(timeAt(x), plot.view.scale("x"))));
  // A finger slides along a chart to read it, so it zooms only by the button.
  if (event.type === "pointerup" && isMouse && isRange()) zoom();
}
for (const type of ["pointerdown", "pointermove", "pointerup"]) addEventListener(type, follow);
addEventListener("pointerup", () => (pressedAt = null));
addEventListener("pointercancel", () => choose((pressedAt = null)));

addEventListener("keydown", (event) => {
  if (!isTimed(event.target)) return;
  const last = spans().length - 1;
  const at = chosen ? stepAt(chosen[1]) : last;
  const to = { ArrowLeft: Math.max(at - 1, 0), ArrowRight: Math.min(at + 1, last), Home: 0, End: last }[event.key];
  if (event.key === "Enter" && isRange()) zoom();
  if (event.key === "Escape") choose(null);
  if (to === undefined) return;
  event.preventDefault();
  const [start, end] = spans()[to];
  const from = isRange() ? stepAt(chosen[0]) : at;
  if (!event.shiftKey) choose([start, start]);
  else choose(to < from ? [spans()[from][1] - 1, start] : [spans()[from][0], end - 1]);
});

addEventListener("click", (event) => {
  const link = event.target.closest("main a");
  const { save } = event.target.dataset;
  if (event.target.id === "choose") zoom();
  if (save) {
    const chart = all("figure").indexOf(event.target.closest("figure"));
    location.assign(`?${new URLSearchParams([...new URLSearchParams(location.search), ["save", save], ["chart", chart]])}`);
  }
  if (link?.pathname === location.pathname && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    history.pushState(null, "", link.href);
    refresh(true);
  }
});

// Changes a node in place, so that a click, the focus, a selection and scrolling all outlast a renewal.
function morph(old, fresh) {
  if (!old.attributes) return old.data === fresh.data || (old.data = fresh.data);
  if (old.matches(".plot")) return old.setAttribute("aria-label", fresh.ariaLabel);
  for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  if (fresh.defaultSelected) old.selected = true;
  const kind = (node) => `${node.nodeName} ${node.id} ${node.classList?.[0]}`;
  const rest = [...old.childNodes];
  for (const child of [...fresh.childNodes]) {
    const at = rest.findIndex((node, index) => kind(node) === kind(child) && (child.attributes || !index));
    if (at < 0) old.insertBefore(child, rest[0] ?? null);
    for (const passed of rest.splice(0, at)) passed.remove();
    if (at >= 0) morph(rest.shift(), child);
  }
  for (const left of rest) left.remove();
}

const PATIENCE_MS = 5000; // for an answer, before the page counts as stale
let updated = new Date(); // when what is shown was fetched
let asked = null; // the request that is under way
let hasFailed = false;
let timer = null;
const periodMs = () => 1000 * document.querySelector("main").dataset.refreshS;

// By age, so that no way of missing a refresh can leave the page looking fresh.
function showFreshness() {
  const isUnanswered = hasFailed || (asked !== null && Date.now() - asked.at > PATIENCE_MS);
  const isOld = Date.now() - updated > periodMs() + PATIENCE_MS && asked === null;
  const words = isUnanswered ? "No answer since" : isOld ? "Not updated since" : "Updated";
  const text = `${words} ${updated.toISOString().slice(11, 19)} UTC`;
  const status = document.getElementById("freshness");
  document.body.classList.toggle("stale", isUnanswered || isOld);
  if (status.textContent !== text) status.textContent = text;
}

async function refresh(hasMoved = false) {
  if (asked !== null && !hasMoved) return;
  clearTimeout(timer);
  if (!document.hidden) {
    const mine = (asked = { at: Date.now() });
    document.body.ariaBusy = hasMoved;
    // The first look at months of records may take this long.
    const answer = await fetch(location, { signal: AbortSignal.timeout(120_000) }).catch(() => null);
    const text = (await answer?.text().catch(() => null)) ?? "";
    if (asked !== mine) return;
    if (answer?.redirected) history.replaceState(null, "", answer.url);
    const main = new DOMParser().parseFromString(text, "text/html").querySelector("main");
    [asked, hasFailed, document.body.ariaBusy] = [null, !main, false];
    if (main) {
      morph(document.querySelector("main"), main);
      updated = new Date();
    }
  }
  timer = setTimeout(refresh, periodMs());
  showFreshness();
  await drawAll();
  choose(chosen);
}

for (const type of ["scroll", "resize"]) addEventListener(type, drawAll);
addEventListener("beforeprint", () => all(".plot").forEach((plot) => draw(plot, true)));
addEventListener("popstate", () => refresh(true));
document.addEventListener("visibilitychange", () => refresh());
setInterval(showFreshness, 500);
timer = setTimeout(refresh, periodMs());
showFreshness();
// Heights first, or the charts below would seem to be in sight.
for (const plot of all(".plot")) plot.style.height = `${parsed(plot.parentElement, "chart").spec.height}px`;
drawAll();
